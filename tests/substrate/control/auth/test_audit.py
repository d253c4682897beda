import json

import pytest

from ax_api.proto import ax_pb2 as ax
from substrate.control.auth import audit
from substrate.control.auth.guard import ADMINISTRATOR
from substrate.proto import control_pb2 as pb


def test_the_log_is_rotated_with_no_line_lost_across_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "FILE_BYTES", 500)
    names = [f"a{number:02}" for number in range(30)]
    for name in names:
        log = audit.AuditLog(tmp_path / "audit.log")
        log.record(ADMINISTRATOR, "DeleteActor", pb.Ref(name=name), None, "ok")
        log.close()
    texts = [file.read_text() for file in tmp_path.iterdir()]
    assert max(map(len, texts)) < 700
    assert sorted(json.loads(line)["name"] for text in texts for line in text.splitlines()) == names


@pytest.mark.parametrize("outcome", ["PermissionDenied", "NoCapacity", "Cancelled"])
def test_a_batch_that_is_too_large_cannot_flood_the_log_and_still_names_its_atespaces(tmp_path, outcome):
    tasks = [{"atespace": atespace, "name": "a"} for atespace in ("own", "other") * 10_000]
    log = audit.AuditLog(tmp_path / "audit.log")
    log.record(ADMINISTRATOR, "DeleteTasks", ax.DeleteTasksRequest(tasks=tasks), None, outcome)
    log.close()
    lines = (tmp_path / "audit.log").read_text().splitlines()
    assert [json.loads(line)["atespace"] for line in lines] == ["own", "other"]
