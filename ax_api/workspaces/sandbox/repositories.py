"""Checks out one revision of a repository."""

from __future__ import annotations

import os
import time
from typing import Any

from .processes import Deadline, Failed, run, say

RETRY_DELAYS = (0.5, 2.0)

# Inode numbers and change times differ in each sandbox, and would make git read every file again.
_CONFIG = "[core]\n\tcheckStat = minimal\n\ttrustctime = false\n"


class Clone:
    def __init__(self, git: str, checkout: dict[str, Any], folder: str, deadline: Deadline) -> None:
        self._program = git
        self._url: str = checkout["remote"]["url"]
        self._commit: str = checkout["revision"]["commit"]
        self._ref: str = checkout["revision"]["ref"]
        self._depth = [f"--depth={checkout['depth']}"] if checkout["depth"] else []
        self._folder = folder
        self._deadline = deadline

    def make(self) -> None:
        say(f"[ax] cloning {self._url} at {self._ref or 'commit'} {self._commit[:12]} into {self._folder}")
        os.makedirs(self._folder, exist_ok=True)
        self._git("init", "--quiet", "--initial-branch=main")
        with open(f"{self._folder}/.git/config", "a") as config:
            config.write(_CONFIG)
        self._git("config", "--", "remote.origin.url", self._url)
        self._git("config", "remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*")
        if not self._commit:
            return
        self._fetch()
        if self._ref.startswith("refs/heads/"):
            branch = self._ref.removeprefix("refs/heads/")
            self._git("symbolic-ref", "HEAD", self._ref)
            self._git("reset", "--quiet", "--hard", self._commit)
            self._git("config", f"branch.{branch}.remote", "origin")
            self._git("config", f"branch.{branch}.merge", self._ref)
        else:
            self._git("checkout", "--quiet", "--force", "--detach", self._commit)

    def _fetch(self) -> None:
        fetch = ("fetch", "--quiet", "--no-auto-gc")
        if self._ref:
            local = self._ref.replace("refs/heads/", "refs/remotes/origin/", 1)
            refspec = f"+{self._ref}:{local}" if local.startswith("refs/") else self._ref
            self._git(*fetch, *self._depth, "origin", "--", refspec, patient=True)
            if self._succeeds("cat-file", "-e", f"{self._commit}^{{commit}}"):
                return
        # A commit was asked for, or the ref has moved since it was resolved. Not every server gives out
        # a commit by its id, and none by a short one.
        if not self._succeeds(*fetch, *self._depth, "origin", self._commit):
            self._git(*fetch, "--tags", "origin", patient=True)
            if not self._succeeds("cat-file", "-e", f"{self._commit}^{{commit}}"):
                raise Failed("CloneFailed", f"{self._url} has no branch, tag or commit {self._commit}")

    def _run(self, *arguments: str) -> tuple[int, str]:
        command = [self._program, "-c", "safe.directory=*", *arguments]
        return run(command, self._folder, self._deadline, f"the clone of {self._url}")

    def _succeeds(self, *arguments: str) -> bool:
        return self._run(*arguments)[0] == 0

    def _git(self, *arguments: str, patient: bool = False) -> None:
        code, output = self._run(*arguments)
        for delay in RETRY_DELAYS if patient else ():
            if code:
                time.sleep(delay)
                code, output = self._run(*arguments)
        if code:
            raise Failed("CloneFailed", f"{self._url}: {output.strip()}")
