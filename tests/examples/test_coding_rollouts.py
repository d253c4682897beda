import json
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "coding_rollouts.py"


def test_the_winners_diff_comes_back_and_nothing_is_left(cluster, tmp_path):
    with cluster.connect() as client:
        before = [actor.name for actor in client.actors()]
        command = [sys.executable, EXAMPLE, "--connect", "--forks", "6"]
        done = subprocess.run(command, env=cluster.environ, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert [actor.name for actor in client.actors()] == before
    assert "+    return year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)" in done.stdout
    trajectories = [
        json.loads(line) for line in (tmp_path / "coding_rollouts.jsonl").read_text().splitlines()
    ]
    assert sorted((each["index"], each["reward"]) for each in trajectories) == [
        (i, int(i == 0)) for i in range(6)
    ]
    assert all(each["patch"] in each["diff"] for each in trajectories)
