"""The handle of an actor."""

from __future__ import annotations

import dataclasses
import io
import secrets
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from typing import TYPE_CHECKING, Any, Self, cast

from substrate.client import arguments, calls, fanout, files, traces, watching
from substrate.client.arguments import Data, Duration, Text
from substrate.client.link import Link
from substrate.client.process import MAX_OUTPUT, Capture, OnOutput, Process, Transcript, execute
from substrate.client.results import ActorInfo, Event, ExecResult, FileInfo, Item, Outcome, Value
from substrate.client.shell import Shell
from substrate.client.traces import TraceLine
from substrate.errors import Missing, NotFound
from substrate.model.units import parse_duration
from substrate.proto import control_pb2 as pb

if TYPE_CHECKING:
    import httpx

# A request may wait in the queue for a worker before it starts.
REQUEST_TIMEOUT = 600


class Identity:
    """What identifies a handle. Those of one actor are equal; a later actor of the same name differs."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.id = link.id
        self.name = link.name
        self.atespace = link.atespace

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Actor {self._link}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._link,)


class Actor(Identity):
    """The handle of an actor. Calls that run in it wake it. As a context manager, it deletes the actor."""

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._shells: dict[tuple[str, str], Shell] = {}
        self._calling = link.transport.new_lock()
        self.call = calls.Methods(self._call)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        with suppress(NotFound):
            await self.delete()

    async def info(self) -> ActorInfo:
        return ActorInfo.of(await self._link.transport.call("GetActor", self._link.record))

    async def events(self) -> list[Event]:
        """Its recent history, as far as the server remembers it."""
        found = await self._link.transport.call("ListEvents", self._link.record)
        return [Event(event.time, event.kind, event.detail) for event in found.events]

    async def suspend(self) -> ActorInfo:
        """Save the actor and free its memory. Returns once the snapshot is durable."""
        return self._seen(await self._link.call("SuspendActor", pb.SuspendRequest(actor=self._link.ref)))

    async def resume(self, worker: str | None = None, *, boot: bool = False) -> ActorInfo:
        """Wake it now. `boot` starts afresh from its files, giving up its processes and their memory."""
        worker = arguments.text(worker or "", "worker")
        request = pb.ResumeRequest(actor=self._link.ref, worker=worker, boot=boot)
        return self._seen((await self._link.call("ResumeActor", request)).actor)

    async def delete(self) -> None:
        await self._link.transport.call("DeleteActor", self._link.record)

    async def set_ttl(self, ttl: Duration | None, *, on_expiry: str = "delete") -> ActorInfo:
        """Have it deleted, or suspended, this long from now; with None never. Does not wake it."""
        return await self._update(
            ttl=arguments.seconds(ttl, "ttl"), suspend_at_expiry=arguments.suspends(on_expiry)
        )

    async def set_egress(self, rules: Sequence[str]) -> ActorInfo:
        """Replace its egress rules. Restarts nothing, and does not wake it."""
        return await self._update(egress=pb.RuleList(rules=arguments.texts(rules, "rules")))

    async def annotate(self, annotations: Mapping[str, str]) -> ActorInfo:
        """Add or replace annotations. An empty value removes one. Does not wake it."""
        return await self._update(annotations=arguments.annotation_map(annotations))

    def unless_suspended(self) -> Actor:
        """A handle whose commands and file calls never undo a `suspend`: they raise `Suspended`."""
        return Actor(dataclasses.replace(self._link, unless_suspended=True))

    async def usage(self) -> pb.SandboxUsage:
        """The memory and disk that it uses, as its own programs see them."""
        return cast(pb.SandboxUsage, await self._link.call("GetSandboxUsage", self._link.ref))

    async def url(self, port: int, ttl: Duration = "1h") -> str:
        """A URL at which anyone who has it reaches that port, with no header, until `ttl` has passed."""
        request = pb.UrlRequest(
            actor=self._link.record,
            port=arguments.whole_number(port, "port", most=65535),
            ttl=arguments.seconds(parse_duration(ttl), "ttl"),
        )
        made: pb.Url = await self._link.transport.call("CreateUrl", request)
        return made.url

    async def logs(self) -> bytes:
        """What its command has printed. Never wakes it."""
        return b"".join([chunk async for chunk in self._log_chunks(follow=False)])

    def follow_logs(self) -> AsyncGenerator[bytes, None]:
        """What its command has printed, and then what it prints."""
        return self._log_chunks(follow=True)

    async def trace(self) -> list[TraceLine]:
        """What it has done, if it was created with `trace=True`. Never wakes it, and outlasts it."""
        return [
            line async for line in traces.read(self._link.transport, pb.TraceRequest(actor=self._link.record))
        ]

    async def checkpoint(self) -> str:
        """Keep its present state, and return a mark for `rollback`."""
        mark: pb.CheckpointRef = await self._link.call("Checkpoint", self._link.ref)
        return mark.id

    async def rollback(self, mark: str) -> None:
        """Go back to a checkpoint, which stays usable."""
        actor = await self._link.transport.call("Rollback", self._checkpoint_ref(mark))
        self._link.acknowledge(actor.rollbacks)
        for shell in self._shells.values():
            shell._process = None  # Or it would wait a moment for output that is gone.

    async def drop_checkpoint(self, mark: str) -> None:
        await self._link.transport.call("DropCheckpoint", self._checkpoint_ref(mark))

    async def save_template(
        self,
        name: str,
        *,
        labels: Mapping[str, str] | None = None,
        ttl: Duration | None = None,
        annotations: Mapping[str, str] | None = None,
        replace: bool = False,
    ) -> pb.Template:
        """Make a template whose actors start with its present files and processes. It runs on."""
        request = pb.SaveTemplateRequest(
            actor=self._link.ref,
            name=arguments.text(name, "name"),
            labels=arguments.labels(labels),
            ttl=arguments.seconds(ttl, "ttl"),
            annotations=arguments.annotation_map(annotations),
            replace=replace,
        )
        return cast(pb.Template, await self._link.call("SaveTemplate", request))

    async def fork(
        self,
        n: int | Sequence[str] = 1,
        *,
        annotations: Mapping[str, str] | None = None,
        on_expiry: str = "delete",
        labels: Mapping[str, str] | None = None,
        ttl: Duration | None = None,
        seeds: Iterable[int] | None = None,
    ) -> list[Actor]:
        """Independent copies of its present state: `n` of them, or one for each name in the list `n`.

        They have its labels and annotations, and these. Python actors take `seeds`.
        """
        names: list[str] = []
        if isinstance(n, Sequence) and not isinstance(n, str):
            n = len(names := arguments.texts(n, "the forks' names"))
        count = arguments.whole_number(cast(int, n), "the number of forks", least=0)
        request = pb.ForkRequest(
            actor=self._link.ref,
            count=count,
            names=names,
            annotations=arguments.annotation_map(annotations),
            suspend_at_expiry=arguments.suspends(on_expiry),
            labels=arguments.labels(labels),
            ttl=arguments.seconds(ttl, "ttl"),
            seeds=calls.seeds(seeds, count),
        )
        children = (await self._link.call("Fork", request)).actors if n else []
        return [Actor(Link.to(self._link.transport, child)) for child in children]

    def map(
        self,
        function: Callable[[Actor, Item], Awaitable[Value]],
        items: Iterable[Item],
        *,
        concurrency: int = fanout.DEFAULT_CONCURRENCY,
        ttl: Duration | None = None,
        seeds: Iterable[int] | None = None,
    ) -> AsyncGenerator[Outcome[Item, Value], None]:
        """Await `function(child, item)` on a fork for each item, yielding outcomes as they finish."""
        forks = fanout.Forks(self._link, items, concurrency, ttl, seeds)
        return fanout.in_tasks(forks, lambda child, item: function(Actor(child), item))

    async def request(
        self, /, method: str, path: str = "/", *, timeout: Duration | None = REQUEST_TIMEOUT, **options: Any
    ) -> httpx.Response:
        """One HTTP request to its port. `options` are httpx's, such as content, json, params and headers."""
        async with self.stream(method, path, timeout=timeout, **options) as reply:
            await self._link.transport.read_body(reply)
        return reply

    def stream(
        self, /, method: str, path: str = "/", *, timeout: Duration | None = REQUEST_TIMEOUT, **options: Any
    ) -> AbstractAsyncContextManager[httpx.Response]:
        """Like `request`, as a context manager whose reply is read as it arrives."""
        from substrate.client.http import exchange

        return exchange(self._link, method, path, timeout, options)

    async def exec(
        self,
        command: Sequence[Text],
        *,
        cwd: Text | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        stdin: Data | None = None,
        timeout: Duration | None = None,
        on_stdout: OnOutput = None,
        on_stderr: OnOutput = None,
        max_output: int | str = MAX_OUTPUT,
        parkable: bool = False,
    ) -> ExecResult:
        """Run a command, at most once. A fault of the platform is an exception, never an exit code."""
        start = arguments.process_request(command, cwd, env, timeout, user)
        start.id, start.parkable = secrets.token_hex(12), parkable
        transcript = Transcript(Capture(max_output, on_stdout), Capture(max_output, on_stderr))
        return await execute(self._link, start, stdin, transcript)

    async def start(
        self,
        command: Sequence[Text],
        *,
        cwd: Text | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        stdin: bool = False,
        timeout: Duration | None = None,
        id: str | None = None,
    ) -> Process:
        """Start a background process. An `id` starts at most one, so such a call is safe to repeat."""
        start = arguments.process_request(command, cwd, env, timeout, user)
        start.actor.CopyFrom(self._link.ref)
        start.id, start.stdin = arguments.text(id or "", "id"), stdin
        return self.process((await self._link.call("StartProcess", start)).id)

    def launch(
        self,
        command: Sequence[Text],
        *,
        cwd: Text | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        stdin: bool = False,
        timeout: Duration | None = None,
        terminal: tuple[int, int] | None = None,
        id: str | None = None,
    ) -> AsyncGenerator[pb.ProcessOutput, None]:
        """`start` and `Process.consume` in one call, so that no output is lost. `terminal` is its size."""
        start = arguments.process_request(command, cwd, env, timeout, user)
        start.actor.CopyFrom(self._link.ref)
        start.id, start.stdin = arguments.text(id or "", "id"), stdin
        if terminal:
            start.terminal.CopyFrom(arguments.terminal_size(terminal))
        return self._link.stream("LaunchProcess", start)

    async def processes(self) -> list[pb.ProcessInfo]:
        """The background processes that still run."""
        return list((await self._link.call("ListProcesses", self._link.ref)).processes)

    def process(self, id: str | int) -> Process:
        """A background process, by id or pid. It was started in this actor, or before it was forked."""
        if isinstance(id, int):
            return Process(self._link, "", arguments.whole_number(id, "a pid"))
        return Process(self._link, arguments.text(id, "id"))

    def shell(self, name: str = "default", *, user: str | int | None = None) -> Shell:
        """That user's shell of that name, which starts with its first command."""
        user = arguments.user_name(user)
        return self._shells.setdefault((name, user), Shell(self._link, name, user))

    async def read_file(self, path: Text, *, user: str | None = None) -> bytes:
        content = io.BytesIO()  # Joining the chunks would take twice the memory.
        async for chunk in self.read_chunks(path, user=user):
            content.write(chunk)
        return content.getvalue()

    def read_chunks(self, path: Text, *, user: str | None = None) -> AsyncGenerator[bytes, None]:
        """A file's content, as it arrives."""
        return files.read(self._link, path, user=user)

    async def write_file(
        self,
        path: Text,
        data: Data | AsyncIterable[bytes],
        *,
        mode: int | None = None,
        user: str | None = None,
    ) -> None:
        """Write a file, which is replaced only once all of `data` has arrived. `user` becomes its owner."""
        mode = 0 if mode is None else arguments.whole_number(mode, "mode", most=0o7777)
        if isinstance(data, AsyncIterable):
            await files.write_async(self._link, path, data, mode, user)
        else:
            await files.write(self._link, path, arguments.chunks(data, "data"), mode=mode, user=user)

    async def stat(self, path: Text, *, user: str | None = None) -> FileInfo:
        return FileInfo.of(await self._link.call("GetFileInfo", files.path_request(self._link, path, user)))

    async def list_files(
        self, path: Text = ".", depth: int = 1, *, user: str | None = None
    ) -> list[FileInfo]:
        """What a folder holds, `depth` levels down, in order of name. Links to folders are not entered."""
        request = files.path_request(self._link, path, user)
        request.depth = arguments.whole_number(depth, "depth")
        return [
            FileInfo.of(file)
            async for batch in self._link.stream("ListFiles", request)
            for file in batch.files
        ]

    async def make_folder(self, path: Text, *, exist_ok: bool = True, user: str | None = None) -> FileInfo:
        """Make a folder and its missing parents."""
        request = files.path_request(self._link, path, user)
        request.exist_ok = exist_ok
        return FileInfo.of(await self._link.call("MakeFolder", request))

    async def move(self, source: Text, destination: Text, *, user: str | None = None) -> FileInfo:
        """Give a file or folder the path `destination`, making missing parents. A file there is replaced."""
        request = files.path_request(self._link, source, user, destination)
        return FileInfo.of(await self._link.call("MoveFile", request))

    async def remove(self, path: Text, *, missing_ok: bool = False, user: str | None = None) -> None:
        """Remove a file, a link, or a folder with all that is in it."""
        with suppress(*[Missing] * bool(missing_ok)):
            await self._link.call("RemoveFile", files.path_request(self._link, path, user))

    async def watch(
        self, path: Text, *, recursive: bool = False, user: str | None = None
    ) -> AsyncGenerator[list[watching.Change], None]:
        """A folder's changes, as they happen. The first list is empty, and comes once the watch has begun."""
        async with aclosing(
            watching.stream(self._link, await self.stat(path, user=user), recursive)
        ) as lists:
            async for changes in lists:
                yield changes

    async def start_watcher(
        self, path: Text, *, recursive: bool = False, user: str | None = None
    ) -> watching.Watcher:
        """Collect a folder's changes in the sandbox, to be fetched later."""
        return await watching.start(self._link, await self.stat(path, user=user), recursive)

    def watcher(self, id: str) -> watching.Watcher:
        """A watcher that was started earlier."""
        return watching.Watcher(self._link, arguments.text(id, "id"))

    async def upload(self, local: Text, remote: Text) -> None:
        """Copy a file or folder to the path `remote`. Folders are merged."""
        await files.upload(self._link, local, remote)

    async def download(self, remote: Text, local: Text) -> None:
        """Copy a file or folder to the path `local`. Folders are merged, and nothing is written outside."""
        await files.download(self._link, remote, local)

    async def _log_chunks(self, *, follow: bool) -> AsyncGenerator[bytes, None]:
        request = pb.LogsRequest(actor=self._link.record, follow=follow)
        async with aclosing(self._link.transport.stream("ReadLogs", request)) as chunks:
            async for chunk in chunks:
                yield chunk.data

    async def _call(self, request: pb.CallRequest) -> Any:
        return calls.unpack(await self._send_call(request))

    async def _send_call(self, request: pb.CallRequest) -> Any:
        """Sends this handle's calls in the order that they are awaited, which gRPC alone does not promise."""
        async with self._calling:
            request.actor.CopyFrom(self._link.ref)
            return await self._link.call("Call", request)

    async def _update(self, **changes: Any) -> ActorInfo:
        request = pb.UpdateActorRequest(actor=self._link.record, **changes)
        return ActorInfo.of(await self._link.transport.call("UpdateActor", request))

    def _seen(self, actor: pb.Actor) -> ActorInfo:
        self._link.require_seen(actor.rollbacks)
        return ActorInfo.of(actor)

    def _checkpoint_ref(self, mark: str) -> pb.CheckpointRef:
        return pb.CheckpointRef(actor=self._link.record, id=arguments.text(mark, "the mark"))
