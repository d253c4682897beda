"""Runs, saves and restores a Python actor: its object, variables, random generators and /tmp."""

from __future__ import annotations

import importlib
import os
import pickle
import random
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from substrate.client import pickling
from substrate.guest.flow import Reset
from substrate.worker.sandbox.python.guest import graph, pickler, scratch, state, tracing

if TYPE_CHECKING:
    import asyncio

RETURNED, RAISED = b"\0", b"\1"  # A reply ends with one. Before RAISED are the traceback and its length.
MAX_TRACEBACK, MAX_SUMMARY = 64 << 10, 500
INTERRUPT_AGAIN_SECONDS = 0.25


class _Expired(BaseException):
    """Interrupts a call that timed out. Not an Exception, so that the method's handlers let it through."""


class _BadArguments(Exception):
    pass


class Actor:
    def __init__(self, code: state.Code) -> None:
        self._code = code
        self._object: Any = None
        self._owner = ""  # The actor whose random generators these are. A fork finds another's id here.
        self._stored_digest = b""
        self._loop: asyncio.AbstractEventLoop | None = None

    def restore(self, parts: list[bytes | bytearray]) -> None:
        try:
            stored = state.load(parts, self._code)
        except BaseException as error:
            path = tracing.unloadable_path(parts, self._code) or "its state"
            raise state.Unloadable(f"{path} cannot be unpickled ({_summary(error)})") from None
        self._object, self._owner = stored["object"], stored["owner"]
        self._code.set_variables(stored["variables"])
        random.setstate(stored["random"])
        if stored["numpy"]:
            _numpy_random().set_state(stored["numpy"])
        elif "numpy.random" in sys.modules:
            _numpy_random().seed()
        if stored.get("scratch"):  # Where the first release kept it.
            scratch.unpack(stored["scratch"])
        # Equal states can pickle differently before and after a round trip, so compare with this one.
        with suppress(Exception):
            self._stored_digest = state.digest(self._dump().parts)

    def save(self, file: int) -> None:
        """Writes the state, unless it is still the one that was restored, and then a `state.Outcome`."""
        os.ftruncate(file, 0)
        try:
            parts, sure_to_load = self._dump()
            if not self._stored_digest or state.digest(parts) != self._stored_digest:
                state.write(parts, file)
            outcome = state.Outcome.SURE_TO_LOAD if sure_to_load else state.Outcome.NEEDS_TRIAL
        except Exception as error:
            os.ftruncate(file, 0)
            os.pwrite(file, self._explain(error).encode(errors="replace"), 0)
            outcome = state.Outcome.FAILED
        os.pwrite(file, bytes([outcome]), os.fstat(file).st_size)

    def call(self, request: dict[str, Any], arguments: bytearray, frozen: Callable[[], float]) -> bytes:
        """Run a method (the constructor, if unnamed). Raises Reset for faults that are not its own."""
        if self._object is None and request["method"]:
            raise Reset("its constructor never finished: delete it and spawn another", "StartFailed")
        self._become(request["actor"], request["seed"])
        try:
            result = _within(request["timeout"], frozen, lambda: self._invoke(request["method"], arguments))
        except _Expired:
            late = f"{request['method'] or 'the constructor'} was interrupted after {request['timeout']:g} s"
            raise Reset(late, "Timeout") from None
        except _BadArguments as error:
            raise Reset(f"the actor cannot unpickle the arguments ({error})", "InvalidArgument") from None
        except BaseException as error:
            return _describe(error)
        finally:
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
        try:
            reply = pickling.dump_message(result)
        except Exception as error:
            problem = f"cannot be pickled: {error}"
        else:
            if len(reply) <= request["limit"]:
                return reply + RETURNED
            problem = f"is over the limit of {request['limit'] >> 20} MiB"
        raise Reset(f"{request['method']} ran, but its result {problem}", "InvalidArgument")

    def _invoke(self, method: str, arguments: bytearray) -> object:
        try:
            args, kwargs = pickle.loads(arguments)
        except Exception as error:
            raise _BadArguments(_summary(error)) from None
        if not method:
            self._object = self._code.cls(*args, **kwargs)
            return None
        result = getattr(self._object, method)(*args, **kwargs)
        return self._await(result) if isinstance(result, CoroutineType) else result

    def _await(self, work: Coroutine[Any, Any, object]) -> object:
        import asyncio

        loop = self._loop = self._loop or asyncio.new_event_loop()
        task = loop.create_task(work)
        try:
            return loop.run_until_complete(task)
        finally:
            if task.cancel():  # It was interrupted, and must not go on during the next call.
                loop.run_until_complete(asyncio.wait([task]))

    def _become(self, identity: dict[str, str], seed: int | None) -> None:
        if os.environ.get("AX_ACTOR_ID") != identity["id"]:
            os.environ.update({f"AX_ACTOR_{field.upper()}": value for field, value in identity.items()})
        if self._owner != identity["id"]:
            self._owner = identity["id"]
            # From its id, so that a rollback to before its first call repeats the same numbers.
            random.seed(self._owner if seed is None else seed)
            if seed is not None:
                _numpy_random().seed(seed)
            elif "numpy" in sys.modules:
                _numpy_random().seed(list(self._owner.encode()))

    def _dump(self) -> pickler.Dumped:
        values = {
            "object": self._object,
            "owner": self._owner,
            "variables": self._code.variables(),
            "random": random.getstate(),
            "numpy": _numpy_random().get_state(legacy=False) if "numpy.random" in sys.modules else None,
        }
        parts, sure_to_load = pickler.dump(values, self._code, self._named)
        return pickler.Dumped(scratch.add_to(parts), sure_to_load)  # Last: a `__getstate__` may write there.

    def _named(self) -> dict[str, object]:
        return self._code.named(self._object, self._code.variables())

    def _explain(self, error: Exception) -> str:
        path = None
        if isinstance(error, graph.Refused):
            with suppress(Exception):
                path = graph.path_to(error.value, self._named(), graph.live_steps)
            return f"{path or f'a {type(error.value).__name__} in its state'} {error}"
        if isinstance(error, graph.TooDeep):
            with suppress(Exception):
                path = deque(graph.walk(self._named(), graph.live_steps), 1)[0].path()
            return f"{path or 'its state'} is nested too deeply to be pickled"
        if isinstance(error, scratch.Unstorable):
            return str(error)
        return f"its state cannot be written ({_summary(error)})"


def _summary(error: BaseException) -> str:
    """One line: the error, and where the actor's code or a library raised it."""
    text = " ".join(f"{type(error).__name__}: {error}".split())[:MAX_SUMMARY]
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = os.path.dirname(frame.filename) == os.path.dirname(__file__)
    return text if is_ours else f"{text}, at {os.path.basename(frame.filename)}:{frame.lineno}"


def _numpy_random() -> Any:
    return importlib.import_module("numpy.random")


def _within(seconds: float | None, frozen: Callable[[], float], work: Callable[[], object]) -> object:
    """Interrupt `work` after `seconds`, not counting those that `frozen` gives."""
    if not seconds:
        return work()
    running, expired, deadline = True, False, time.monotonic() + seconds

    def interrupt(*_: object) -> None:
        nonlocal expired, deadline
        if running and not expired and (left := (deadline := deadline + frozen()) - time.monotonic()) > 0:
            signal.setitimer(signal.ITIMER_REAL, max(left, 0.001), INTERRUPT_AGAIN_SECONDS)
        elif running:
            expired = True
            raise _Expired

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, min(seconds, 1e9), INTERRUPT_AGAIN_SECONDS)
        return work()
    finally:
        running = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        if expired:  # Even if the method caught the interruption.
            raise _Expired


def _describe(error: BaseException) -> bytes:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if frame.filename != __file__]
    text = "".join(report.format()).encode(errors="backslashreplace")[-MAX_TRACEBACK:]
    pickled = b""
    for candidate in (error, _WithoutConstructor(error)):
        with suppress(Exception):
            copy = pickle.loads(attempt := pickling.dump_message(candidate))
            if candidate is not error or str(copy) == str(error):
                pickled = attempt
                break
    return pickled + text + len(text).to_bytes(4, "big") + RAISED


class _WithoutConstructor:
    """Pickles an exception without calling its constructor, which often does not accept its `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.rebuild_exception, (type(self._error), self._error.args), vars(self._error)
