"""An event loop on which time passes only when nothing is ready to run."""

import asyncio
import functools

WALL_START = 1_800_000_000.0


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._selector = self
        self.after_step = lambda: None

    def time(self):
        return self._now

    def select(self, timeout):
        self.after_step()
        if timeout is None:
            raise RuntimeError("deadlock: nothing is left to run")
        # A step takes a moment, so that a loop which never sleeps still meets its deadline.
        self._now += max(timeout, 1e-6)
        return []

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def now():
    return asyncio.get_running_loop().time()


def wall():
    return WALL_START + now()


def run(main):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main)


def virtual_time(test):
    """Run an async test on a virtual loop."""

    @functools.wraps(test)
    def wrapper(*args, **kwargs):
        run(test(*args, **kwargs))

    return wrapper
