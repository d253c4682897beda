"""Checks on processes that a test started."""

import time

import psutil


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def survivors(processes, seconds=20):
    """Those still alive after up to `seconds`, by name. They are killed, so a failed test leaves nothing."""
    deadline = time.monotonic() + seconds
    while (left := [each for each in processes if alive(each)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    names = [each.name() for each in left]
    for each in left:
        each.kill()
    return names
