"""Reads a job as JSON from stdin, prints a transcript, and ends stderr with a report as JSON."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import mcp_config, skills
from .processes import Deadline, Failed, say, shell
from .repositories import Clone

_SEARCH_SECONDS = 2
_SCRATCH = {"/.ax", "/dev", "/proc", "/run", "/sys", "/tmp", "/var/cache", "/var/log", "/var/tmp"}
_CACHES = {"__pycache__", ".cache", ".npm"}


def main() -> None:
    job, started = json.load(sys.stdin), time.monotonic()
    report: dict[str, Any] = {"left_out": []}
    try:
        (fetch if job["stage"] == "fetch" else set_up)(job, Deadline(job["seconds"]), report)
    except Failed as error:
        report["failure"] = (error.reason, str(error))
    except OSError as error:
        report["failure"] = ("SetupFailed", str(error))
    print("\n" + json.dumps(report | {"seconds": time.monotonic() - started}), file=sys.stderr)


def fetch(job: dict[str, Any], deadline: Deadline, report: dict[str, Any]) -> None:
    for part in job["parts"]:
        os.makedirs(part["path"], exist_ok=True)
        for checkout in sorted(part["repositories"], key=lambda each: len(each["folder"])):
            Clone(job["git"], checkout, checkout["folder"], deadline).make()
        if part["skills_path"]:
            os.makedirs(part["skills_path"], exist_ok=True)
        for source in part["skills"]:
            with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
                # A repository that is itself one skill gives it its name.
                name = source["checkout"]["remote"]["url"].rstrip("/").rpartition("/")[2].removesuffix(".git")
                Clone(job["git"], source["checkout"], f"{scratch}/{name}", deadline).make()
                if names := skills.install(Path(scratch, name), source["query"], Path(part["skills_path"])):
                    say(f"[ax] skills in {part['skills_path']}: {', '.join(names)}")
                else:
                    report["left_out"].append(f"skill query {source['query']!r}: no skill matches")
        for path, content in part["files"].items():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_bytes(content.encode())
        if part["mcp_servers"]:
            report["left_out"] += mcp_config.write(Path(part["path"]), part["mcp_servers"])


def set_up(job: dict[str, Any], deadline: Deadline, report: dict[str, Any]) -> None:
    started = time.time()
    for part in job["parts"]:
        for command in part["commands"]:
            code, output = shell(command, part["path"], deadline)
            if code:
                raise Failed(
                    "SetupFailed", f"`{command[:200]}` exited with code {code}: {output[-1000:].strip()}"
                )
        if part["goal"]:
            from .goal import pursue  # Its imports are slow in a sandbox.

            try:
                pursue(part["goal"], part["path"], job["layers"], job["provider"], deadline)
            except Failed as error:
                report["unmet_goal"] = str(error)
                say(f"[ax] goal failed: {error}")
    if strays := written_elsewhere("/", {*job["layers"], *_SCRATCH}, started):
        report["left_out"].append(f"what setup wrote outside the Workspace, such as {', '.join(strays)}")


def written_elsewhere(root: str, skipped: set[str], since: float) -> list[str]:
    """A few paths that changed, which Tasks will not see. The search is brief, so it can miss some."""
    found: list[str] = []
    folders, end = deque([root]), time.monotonic() + _SEARCH_SECONDS
    while folders and len(found) < 3 and time.monotonic() < end:
        folder = folders.popleft()
        with suppress(OSError), os.scandir(folder) as entries:
            has_news = os.stat(folder).st_mtime >= since
            for entry in entries:
                if entry.path in skipped or entry.name in _CACHES:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif has_news and entry.stat(follow_symlinks=False).st_ctime >= since:
                    found.append(entry.path)
    return found[:3]
