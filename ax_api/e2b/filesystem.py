"""envd's filesystem service: everything about files but their content."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec

from ax_api.e2b import connect
from ax_api.e2b.connect import Call, in_home
from ax_api.e2b.web import rfc3339
from substrate import FileInfo, aio

TYPES = {"file": "FILE_TYPE_FILE", "folder": "FILE_TYPE_DIRECTORY", "other": "FILE_TYPE_UNSPECIFIED"}
LAST_TIME = 253_402_300_799  # The end of the year 9999, past which a time cannot be written.


class AboutPath(msgspec.Struct):
    path: str = ""
    depth: int = 0
    recursive: bool = False


class Move(msgspec.Struct):
    source: str
    destination: str


class AboutWatcher(msgspec.Struct, rename="camel"):
    watcher_id: str


async def stat(call: Call, asked: AboutPath) -> object:
    return {"entry": _entry(await call.actor.stat(in_home(asked.path), user=call.file_user))}


async def list_folder(call: Call, asked: AboutPath) -> object:
    files = await call.actor.list_files(in_home(asked.path), asked.depth or 1, user=call.file_user)
    return {"entries": [_entry(file) for file in files]}


async def make_folder(call: Call, asked: AboutPath) -> object:
    made = await call.actor.make_folder(in_home(asked.path), exist_ok=False, user=call.file_user)
    return {"entry": _entry(made)}


async def move(call: Call, asked: Move) -> object:
    moved = await call.actor.move(in_home(asked.source), in_home(asked.destination), user=call.file_user)
    return {"entry": _entry(moved)}


async def remove(call: Call, asked: AboutPath) -> object:
    # An empty path is refused: it must not stand for the whole home.
    await call.actor.remove(asked.path and in_home(asked.path), missing_ok=True, user=call.file_user)
    return {}


async def watch(call: Call, asked: AboutPath, seconds: float | None) -> AsyncGenerator[object, None]:
    async with aclosing(
        call.actor.watch(in_home(asked.path), recursive=asked.recursive, user=call.file_user)
    ) as lists:
        await anext(lists)
        yield {"start": {}}
        async for changes in lists:
            for change in changes:
                yield {"filesystem": _event(change)}


async def create_watcher(call: Call, asked: AboutPath) -> object:
    path = in_home(asked.path)
    return {
        "watcherId": (await call.actor.start_watcher(path, recursive=asked.recursive, user=call.file_user)).id
    }


async def get_watcher_events(call: Call, asked: AboutWatcher) -> object:
    return {"events": [_event(change) for change in await call.actor.watcher(asked.watcher_id).changes()]}


async def remove_watcher(call: Call, asked: AboutWatcher) -> object:
    await call.actor.watcher(asked.watcher_id).stop()
    return {}


def _event(change: aio.Change) -> object:
    return {"name": change.path, "type": f"EVENT_TYPE_{change.kind.upper()}"}


def _entry(file: FileInfo) -> object:
    link = {} if file.link_target is None else {"symlinkTarget": file.link_target, "isSymlink": True}
    return {
        "name": file.name,
        "path": file.path,
        "type": TYPES[file.kind],
        "size": str(file.size),
        "mode": file.mode & 0o777,
        "permissions": file.permissions,
        "owner": file.owner,
        "group": file.group,
        "modifiedTime": rfc3339(min(max(file.modified, 0), LAST_TIME)),
    } | link


routes = [
    connect.unary("/filesystem.Filesystem/Stat", AboutPath, stat),
    connect.unary("/filesystem.Filesystem/ListDir", AboutPath, list_folder),
    connect.unary("/filesystem.Filesystem/MakeDir", AboutPath, make_folder),
    connect.unary("/filesystem.Filesystem/Move", Move, move),
    connect.unary("/filesystem.Filesystem/Remove", AboutPath, remove),
    connect.server_stream("/filesystem.Filesystem/WatchDir", AboutPath, watch, {"keepalive": {}}),
    connect.unary("/filesystem.Filesystem/CreateWatcher", AboutPath, create_watcher),
    connect.unary("/filesystem.Filesystem/GetWatcherEvents", AboutWatcher, get_watcher_events),
    connect.unary("/filesystem.Filesystem/RemoveWatcher", AboutWatcher, remove_watcher),
]
