import json
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "gymnasium_rollouts.py"


def test_the_trajectories_equal_a_plain_runs_and_nothing_is_left(cluster, tmp_path):
    with cluster.connect() as client:
        before = client.actors()
        command = [sys.executable, EXAMPLE, "--connect", "--environments", "10", "--steps", "25"]
        done = subprocess.run(command, env=cluster.environ, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert client.actors() == before
    assert "Every trajectory equals" in done.stdout
    lines = [json.loads(line) for line in (tmp_path / "gymnasium_rollouts.jsonl").read_text().splitlines()]
    assert [len(line["steps"]) for line in lines] == [25] * 10
    assert any(step["done"] for line in lines for step in line["steps"])
