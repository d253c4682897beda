"""Finds the value at which an actor's state fails to load."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

from substrate.worker.sandbox.python.guest import graph, state

_CREATING = {pickle.REDUCE: 2, pickle.NEWOBJ: 2, pickle.NEWOBJ_EX: 3, pickle.STACK_GLOBAL: 2}  # Operands.
_FILLING = (pickle.SETITEM, pickle.SETITEMS, pickle.ADDITEMS, pickle.APPEND, pickle.APPENDS)


class _Unbuilt:
    """Stands for the object that failed, and for each later one. It only records what it is given."""

    def __init__(self, operands: list[Any]) -> None:
        self.steps: list[tuple[str, object, object]] = [("", "", each) for each in operands[:1]]
        self.steps += [("", "", each) for group in operands[1:] if type(group) is tuple for each in group]
        self._length = 0

    def __setitem__(self, key: object, value: object) -> None:
        self.steps += graph.item_steps({key: value})

    def append(self, value: object) -> None:
        self.steps.append(("[{}]", self._length, value))
        self._length += 1

    add = append


class _Tracer(state.Definitions, pickle._Unpickler):
    """The unpickler written in Python, whose steps can be replaced. It goes on past the first failure."""

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]

    def __init__(self, parts: list[bytes | bytearray], code: state.Code) -> None:
        super().__init__(io.BytesIO(parts[0]), buffers=parts[1:])
        self.definitions = code.definitions
        self.first_failure: object = None
        self._states: dict[int, tuple[object, object]] = {}

    def steps(self, value: object) -> graph.Steps:
        yield from value.steps if type(value) is _Unbuilt else graph.item_steps(value)
        if id(value) in self._states:
            yield from graph.state_steps(self._states[id(value)][1])

    def create(self, opcode: bytes) -> None:
        height = len(self.stack) - _CREATING[opcode]
        unbuilt = _Unbuilt(self.stack[height:])
        if self.first_failure is not None or not self._succeeds(opcode):
            self.stack[height:] = [unbuilt]
            self._blame(unbuilt)

    def build(self, opcode: bytes) -> None:
        target, given = self.stack[-2:]
        self._states[id(target)] = target, given
        if self.first_failure is not None:
            self.stack.pop()
        elif not self._succeeds(opcode):
            self._blame(target)

    def fill(self, opcode: bytes) -> None:
        if not self._succeeds(opcode):
            self._blame(self.stack[-1])

    def _blame(self, value: object) -> None:
        if self.first_failure is None:
            self.first_failure = value

    def _succeeds(self, opcode: bytes) -> bool:
        with suppress(BaseException):
            pickle._Unpickler.dispatch[opcode[0]](self)  # type: ignore[arg-type]
            return True
        return False


_STEPS = {_Tracer.create: _CREATING, _Tracer.build: [pickle.BUILD], _Tracer.fill: _FILLING}
_Tracer.dispatch |= {code[0]: partial(step, opcode=code) for step, codes in _STEPS.items() for code in codes}


def unloadable_path(parts: list[bytes | bytearray], code: state.Code) -> str | None:
    """The path of the value that fails to load. It loads the state again, so the process must end next."""
    with suppress(Exception):
        tracer = _Tracer(parts, code)
        stored = tracer.load()
        if tracer.first_failure is not None:
            return graph.path_to(
                tracer.first_failure, code.named(stored["object"], stored["variables"]), tracer.steps
            )
    return None
