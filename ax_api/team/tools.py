"""The MCP server's tools. A class's fields are the tool's arguments, and a model reads its docstring."""

from __future__ import annotations

import asyncio
import functools
import json
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from ax_api.proto import ax_pb2 as ax
from ax_api.team.caller import Json, TaskCaller
from substrate.errors import InvalidArgument

T = TypeVar("T")

MAX_TEXT_BYTES = 256 << 10
WAIT_SECONDS = 240  # The HTTP clients of the MCP SDKs give up on a reply after 300.

Name = Annotated[str, Meta(description="The child Task's name: lower-case letters, digits and '-'.")]
Seconds = Annotated[int, Meta(ge=0, le=10**7, description="How long to wait before returning without it.")]


class Tool(msgspec.Struct, forbid_unknown_fields=True):
    async def run(self, caller: TaskCaller) -> Json | str:
        raise NotImplementedError


class RequestApproval(Tool):
    """Ask a person to approve an action, and wait. Do it only if `approved` is true.

    If `pending` is true, or the call fails, call again with exactly the same action to go on waiting.
    """

    action: Annotated[str, Meta(description="Exactly what you will do, in words that the person can judge.")]
    wait_seconds: Seconds = WAIT_SECONDS

    async def run(self, caller: TaskCaller) -> Json:
        try:
            return await _waiting_at_most(self.wait_seconds, caller).ask(self.action)
        except _StillWaiting:
            return {"approved": False, "pending": True, "reason": "no decision yet: call again to wait"}


class CreateChild(Tool):
    """Start a command as a child Task, in a sandbox of its own. It shares your token budget.

    It does not see your files. The same call again gives the same child.
    """

    name: Name
    command: Annotated[list[str], Meta(description="The program and its arguments. There is no shell.")]
    outputs: Annotated[list[str], Meta(description="Files and folders to keep when the command ends.")] = []
    spec: Annotated[
        dict[str, Any],
        Meta(description="Other fields of an AX Task's spec, such as env, gateway, workspaces or retries."),
    ] = {}

    async def run(self, caller: TaskCaller) -> Json:
        spec = self.spec | {"command": self.command} | ({"outputs": self.outputs} if self.outputs else {})
        manifest = {"kind": "Task", "metadata": {"name": self.name}, "spec": spec}
        return _summary(await caller.create_child(json.dumps(manifest).encode()))


class WaitForChild(Tool):
    """Wait until a child's phase is Completed or Failed. If it is neither on return, call again."""

    name: Name
    wait_seconds: Seconds = WAIT_SECONDS

    async def run(self, caller: TaskCaller) -> Json:
        try:
            return _summary(await _waiting_at_most(self.wait_seconds, caller).child(self.name, wait=True))
        except _StillWaiting:
            return _summary(await caller.child(self.name))


class GetChild(Tool):
    """Get a child Task's whole spec and status, without waiting."""

    name: Name

    async def run(self, caller: TaskCaller) -> Json:
        return await caller.child(self.name)


class ListChildren(Tool):
    """List your child Tasks, with the phase of each."""

    async def run(self, caller: TaskCaller) -> Json:
        return {"children": [_summary(child) for child in await caller.children()]}


class ReadChildLogs(Tool):
    """Read the end of what a child's command has printed."""

    name: Name
    lines: Annotated[int, Meta(ge=0, le=10**6, description="How many lines.")] = 200

    async def run(self, caller: TaskCaller) -> str:
        return (await _whole(caller.logs(self.name, self.lines), "ask for fewer lines")).decode(
            errors="replace"
        )


class ReadChildOutput(Tool):
    """Read a text file that a finished child kept in its `outputs`."""

    name: Name
    path: Annotated[str, Meta(min_length=1, description="An output, or a file in one that is a folder.")]

    async def run(self, caller: TaskCaller) -> str:
        url = f"$AX_METADATA_URL/metadata/v1alpha1/ax/children/{self.name}/outputs/{self.path}"
        try:
            return (await _whole(caller.outputs(self.name, self.path), f"download it from {url}")).decode()
        except UnicodeDecodeError:
            raise InvalidArgument(f"that is not UTF-8 text: download it from {url}") from None


class DeleteChild(Tool):
    """Stop and delete a child, with its logs, outputs and own children. That makes room for another."""

    name: Name

    async def run(self, caller: TaskCaller) -> Json:
        return _summary(await caller.delete_child(self.name))


TOOLS: dict[str, type[Tool]] = {
    "request_approval": RequestApproval,
    "create_child": CreateChild,
    "wait_for_child": WaitForChild,
    "get_child": GetChild,
    "list_children": ListChildren,
    "read_child_logs": ReadChildLogs,
    "read_child_output": ReadChildOutput,
    "delete_child": DeleteChild,
}


def offered_to(task: ax.Task) -> list[Json]:
    """The tools as MCP lists them. Those that could only fail are left out, since each costs tokens."""
    return [_described(name) for name in TOOLS if task.spec.children.max or TOOLS[name] is RequestApproval]


@functools.cache
def _described(name: str) -> Json:
    [schema] = msgspec.json.schema_components([TOOLS[name]])[1].values()
    del schema["title"]
    return {"name": name, "description": " ".join(schema.pop("description").split()), "inputSchema": schema}


class _StillWaiting(Exception):
    pass


def _waiting_at_most(seconds: int, caller: TaskCaller) -> TaskCaller:
    async def wait(work: Coroutine[Any, Any, T], /) -> T:
        try:
            async with asyncio.timeout(seconds) as limit:
                return await caller.guest.wait(work)
        except TimeoutError:
            if limit.expired():
                raise _StillWaiting from None
            raise

    return replace(caller, guest=replace(caller.guest, wait=wait))


def _summary(task: Json) -> Json:
    """What a model needs of a Task, in far fewer tokens than all of it."""
    state = task["status"]
    ready = next(each for each in state["conditions"] if each["type"] == "Ready")
    shown = ("phase", "exitCode", "attempts", "outputs", "usage", "pendingApproval")
    return (
        {"name": task["metadata"]["name"]}
        | {key: state[key] for key in shown if key in state}
        | {key: ready[key] for key in ("reason", "message") if key in ready}
    )


async def _whole(pieces: AsyncGenerator[bytes], advice: str) -> bytes:
    data = b""
    async with aclosing(pieces):
        async for piece in pieces:
            if len(data := data + piece) > MAX_TEXT_BYTES:
                raise InvalidArgument(f"that is over {MAX_TEXT_BYTES >> 10} KiB: {advice}")
    return data
