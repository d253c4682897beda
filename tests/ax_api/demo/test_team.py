import json
import re

from tests.support.cluster import ax


def test_a_team_finishes_on_one_slot_with_room_for_one_resident(tmp_path):
    shown = ax(tmp_path, "demo", "--team", "--slots", "1", timeout=230).stdout
    steps = [step.partition("\n") for step in shown.split("\n$ ax ")[1:]]
    printed = {command: output for command, _, output in steps}
    assert re.search("part-11 .* count the primes from 11001 to 12000", printed["get approvals"])
    assert len(re.findall(r"^\W+part-\d\d .* Completed", printed["get tasks"], re.MULTILINE)) == 16
    trace = list(map(json.loads, printed["trace part-11"].splitlines()))
    steps = [line.get("event", line["kind"]) for line in trace if line["kind"] in ("approval", "model-call")]
    assert steps == ["requested", "approved", "model-call"]
    assert shown.splitlines()[-3:] == [
        "16 children found 1862 primes up to 16000",
        "16 model calls used 240 of the lead's 5000 tokens",
        "wrong results: 0",
    ]
