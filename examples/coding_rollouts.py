"""Prepare one sandbox, fork it 64 ways, let each child try a patch, and bring back the one that passes.

Runs offline: `python examples/coding_rollouts.py`.
"""

import argparse
import io
import itertools
import json
import sys
import zipfile
from pathlib import Path

from rich.progress import track

import substrate

BROKEN = "year % 4 == 0"
SOURCE = "def is_leap(year):\n    return {}\n"
TEST = """\
import unittest

from known_years import COMMON, LEAP
from leap import is_leap


class Leap(unittest.TestCase):
    def test_known_years(self):
        self.assertEqual([year for year in sorted(COMMON + LEAP) if is_leap(year)], LEAP)
"""
KNOWN_YEARS = "LEAP = [1600, 1996, 2000, 2020, 2040]\nCOMMON = [1800, 1900, 1999, 2002, 2025, 2100]\n"


def wheel() -> bytes:
    """The test's one dependency."""
    info = "known_years-1.0.dist-info"
    files = {
        "known_years.py": KNOWN_YEARS,
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: known-years\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def candidates() -> list[str]:
    """What a model might propose. One of the 64 is right."""
    guesses = itertools.product((4, 2, 8, 16), (100, 20, 200, 40), (400, 200, 800, 1000))
    return [f"year % {a} == 0 and (year % {b} != 0 or year % {c} == 0)" for a, b, c in guesses]


def prepare(box: substrate.Actor) -> None:
    name = "known_years-1.0-py3-none-any.whl"
    box.write_file(f"/index/known-years/{name}", wheel())
    box.write_file("/index/known-years/index.html", f'<!DOCTYPE html><a href="{name}">{name}</a>')
    box.write_file("project/leap.py", SOURCE.format(BROKEN))
    box.write_file("project/test_leap.py", TEST)
    for command in (
        "pip install --quiet --index-url file:///index known-years",
        "cd project && export PYTHONDONTWRITEBYTECODE=1 && check() { python3 -m unittest; }",
        "git init -q && git add . && git -c user.name=example -c user.email= commit -qm Start",
        "check 2>&1 | grep 'FAILED (failures=1)'",
    ):
        if (done := box.shell().run(command, timeout=300)).exit_code:
            sys.exit(f"{command} failed: {done.stderr.decode()}")


def attempt(child: substrate.Actor, rule: str) -> dict[str, object]:
    """The child's shell is a copy of the parent's: it is in the project, and knows `check`."""
    child.write_file("project/leap.py", SOURCE.format(rule))
    tests = child.shell().run("check", timeout=300)
    diff = child.shell().run("git diff", timeout=300)
    return {
        "reward": int(tests.exit_code == 0),
        "output": tests.stderr.decode(),
        "diff": diff.stdout.decode(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forks", type=int, default=64, help="how many of the 64 patches to try")
    parser.add_argument("--output", type=Path, default=Path("coding_rollouts.jsonl"))
    parser.add_argument("--connect", action="store_true", help="use the cluster from `ax up`")
    options = parser.parse_args()
    rules, winners = candidates()[: options.forks], []
    with (
        substrate.connect() if options.connect else substrate.local() as client,
        client.create(ttl="1h") as box,
        options.output.open("w") as trajectories,
    ):
        prepare(box)
        for outcome in track(box.map(attempt, rules, concurrency=4, ttl="1h"), "Trying patches", len(rules)):
            # Reading `value` raises a platform fault again, so that it cannot pass for a reward of zero.
            print(
                json.dumps({"index": outcome.index, "patch": outcome.item} | outcome.value), file=trajectories
            )
            if outcome.value["reward"]:
                winners.append(outcome.value["diff"])
    print(f"{len(winners)} of {len(rules)} patches passed. The trajectories are in {options.output}.")
    print(*winners, sep="", end="")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
