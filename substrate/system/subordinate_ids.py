"""Runs commands as root of a user namespace that also has this user's subordinate ids, from /etc/subuid.

Id 0 there is the user, and ids from 1 are the subordinate ones. So files can have many owners without root.
"""

from __future__ import annotations

import functools
import os
import shutil
import subprocess

_PREFIX = ("unshare", "--map-root-user", "--map-auto")


@functools.cache
def prefix() -> tuple[str, ...]:
    """The start of such a command. Empty for root, which needs none, and where the machine cannot do it."""
    if os.geteuid() == 0 or not all(map(shutil.which, ("unshare", "newuidmap", "newgidmap"))):
        return ()
    trial = subprocess.run([*_PREFIX, "true"], input=b"", capture_output=True)
    return () if trial.returncode else _PREFIX
