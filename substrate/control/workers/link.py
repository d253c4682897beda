"""The leader's link to one worker: calls, and the replies and notifications that come back."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from typing import TypeVar

import msgspec

from scheduler import ActivationId, Busy, Failed, Gone, Unreachable, WorkerInfo
from substrate.net.link import Link
from substrate.protocol import messages

Result = TypeVar("Result")

_DECODER = msgspec.msgpack.Decoder(messages.ToServer)


class WorkerLink:
    def __init__(
        self,
        key: bytes,
        on_notification: Callable[[messages.Notification], None],
        open_streams: Callable[[ActivationId], messages.Streams],
    ) -> None:
        self._on_notification, self._open_streams = on_notification, open_streams
        self._link = Link(key, _DECODER, self._on_message, dialled=True)
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[messages.Reply]] = {}

    async def dial(self, worker: WorkerInfo, hello: messages.Hello) -> None:
        """Connect and complete the handshake. Raises OSError."""
        await self._link.dial(worker.address)
        self._link.send(hello)

    async def run(self) -> None:
        """Wait for the link to end, and then fail the calls in progress."""
        try:
            await self._link.closed.wait()
        finally:
            self.close()
            for call in self._calls.values():
                if not call.done():
                    call.set_exception(Unreachable("the link to the worker was lost"))

    def close(self) -> None:
        self._link.close()

    def transmitter(self, activation_id: ActivationId) -> Callable[[bytes], None]:
        return lambda data: self._link.send(
            messages.Frames(activation_id, data, self._open_streams(activation_id))
        )

    async def call(self, command: messages.Command, result: type[Result]) -> Result:
        if self._link.closed.is_set():
            raise Unreachable("the link to the worker was lost")
        number = next(self._numbers)
        self._calls[number] = asyncio.get_running_loop().create_future()
        self._link.send(messages.Call(number, command))
        try:
            reply = await self._calls[number]
        finally:
            del self._calls[number]
        if not reply.fault:
            return msgspec.msgpack.decode(reply.result, type=result)
        if reply.fault.kind == Failed.__name__:
            raise Failed(reply.fault.message, reply.fault.code)
        raise (Busy if reply.fault.kind == Busy.__name__ else Gone)(reply.fault.message)

    def _on_message(self, message: messages.ToServer) -> None:
        if not isinstance(message, messages.Reply):
            self._on_notification(message)
        elif (call := self._calls.get(message.id)) and not call.done():
            call.set_result(message)
