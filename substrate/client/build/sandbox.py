"""The sandbox of one step. It is deleted when the step ends, and expires if this process dies first."""

from __future__ import annotations

import io
import json
import secrets
import shlex
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import IO, Any

from substrate.client import arguments
from substrate.client.actor import Actor
from substrate.client.link import Link
from substrate.client.transport import BlockingTransport, Transport, finish
from substrate.errors import Error
from substrate.guest.build import StepError, sources
from substrate.proto import control_pb2 as pb

LABEL = "ax/build"
TTL_SECONDS, RENEW_SECONDS = 60, 10
CALL_SECONDS = 10
HELPER = [
    *("/.ax/bin/python3", "-I", "-S", "-B", "-X", "utf8", "-c"),
    "import sys; sys.path.append('/.ax'); from guest.build.main import main; main()",
]
# An image's own settings must not reach our Python, or the shell that starts it.
HELPER_ENV = {"LC_ALL": "C", "LD_PRELOAD": "", "LD_LIBRARY_PATH": "", "BASH_ENV": "/dev/null"}


class StepSandbox:
    def __init__(self, link: Link) -> None:
        self.actor = Actor(link)
        self.link = link

    async def helper(
        self,
        action: str,
        files: Iterable[sources.Member] | None = None,
        output: Callable[[bytes], object] | None = None,
        **keywords: Any,
    ) -> bytes:
        """Run an action of `guest.build.main` as root, with `files` as its input."""
        done = await self.actor.exec(
            [*HELPER, action, json.dumps(keywords)],
            env=HELPER_ENV,
            stdin=None if files is None else _as_file(sources.pack(files)),
            on_stdout=output,
            max_output="64Ki",
        )
        if done.exit_code:
            reason = done.stderr.decode(errors="replace").strip()
            raise StepError(reason or f"it ended with exit code {done.exit_code}")
        return done.stdout

    async def refusals(self) -> list[pb.Refusal]:
        return list((await self.actor.info()).usage.refusals)

    async def commit(self, exclude: Sequence[str] = ()) -> str:
        """The reference of an image with its changes."""
        request = pb.CommitRequest(actor=self.link.ref, exclude=exclude)
        image: pb.Image = await self.link.call("CommitActor", request)
        return image.reference


class Sandboxes:
    """Makes the sandboxes of one build."""

    def __init__(self, transport: Transport, atespace: str, limits: arguments.SpecOptions) -> None:
        self._transport, self._atespace = transport, atespace
        self._spec = arguments.actor_spec({**limits, "user": "0:0", "cwd": "/"})
        self._spec.for_image, self._spec.metadata_port = True, -1

    @asynccontextmanager
    async def open(self, image: str, *, network: bool = False) -> AsyncIterator[StepSandbox]:
        # Named here, so that it can be deleted even if the reply to its creation is never read.
        ref = pb.Ref(atespace=self._atespace, name=f"build-{secrets.token_hex(6)}")
        request = pb.CreateActorRequest(
            atespace=ref.atespace, name=ref.name, spec=self._spec, labels={LABEL: "step"}, ttl=TTL_SECONDS
        )
        request.spec.image = image
        if not network:
            request.spec.ClearField("access")
        ended = threading.Event()
        threading.Thread(target=self._renew, args=(ref, ended), name="substrate-build", daemon=True).start()
        try:
            yield StepSandbox(Link.to(self._transport, await self._transport.call("CreateActor", request)))
        finally:
            ended.set()
            with suppress(Error):
                await self._transport.call("DeleteActor", ref, timeout=CALL_SECONDS)

    def _renew(self, ref: pb.Ref, ended: threading.Event) -> None:
        """In a thread, since the blocking client has no event loop to do it beside a long step."""
        while not ended.wait(RENEW_SECONDS):
            transport = BlockingTransport.acquire(self._transport.endpoint)
            with suppress(Error):
                request = pb.UpdateActorRequest(actor=ref, ttl=TTL_SECONDS)
                finish(transport.call("UpdateActor", request, timeout=CALL_SECONDS))
            finish(transport.release())


def explain(refusals: Sequence[pb.Refusal]) -> str:
    """Lines to add to a message, which say what the egress rules refused and how to allow it."""
    lines = [f"\n{each.destination} was refused: {each.reason}" for each in refusals]
    if rules := [f"--egress {shlex.quote(each.rule)}" for each in refusals if each.rule]:
        lines.append(f"\nTo allow that, add {' '.join(rules)}. For every public host, add --egress '*'.")
    return "".join(lines)


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        piece, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(piece)] = piece
        return len(piece)


def _as_file(chunks: Iterator[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Chunks(chunks))
