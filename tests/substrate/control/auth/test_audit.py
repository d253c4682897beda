import json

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
