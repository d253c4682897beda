"""Describes, lists, makes, moves and removes files and folders, for the host's `entries` requests.

An action is a generator. It yields a description for the host, or None where the guest may do other work.
In a sandbox whose guest is too old to have this module, the host runs `main` as a program.
"""

from __future__ import annotations

import errno
import json
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress

from . import accounts, loop
from .channel import Request, Stream, as_reset
from .children import Context
from .flow import Reset

OWN_USER = "~"
STEPS_AT_ONCE = 64
_COPY_STEP = 1 << 18

Steps = Iterator[Request | None]


def locate(context: Context, path: str, user: str) -> tuple[Context, str]:
    """The context that gives files to `user`, and the absolute path. With a user, `~` is that user's home."""
    if user:
        context = context if user == OWN_USER else context.as_user(user)
        if path == "~" or path.startswith("~/"):
            path = context.account.home + path[1:]
    return context, context.path(path)


async def serve(context: Context, stream: Stream, request: Request) -> None:
    lines = []
    for count, described in enumerate(_steps(context, request), 1):
        if described:
            lines.append(json.dumps(described) + "\n")
        if count % STEPS_AT_ONCE == 0:
            await stream.write("".join(lines).encode())
            lines.clear()
            await loop.sleep(0)
    await stream.write("".join(lines).encode())


def main() -> None:
    """Takes the request as its argument. A failure goes to stderr, in the form of a stream's reset."""
    try:
        context = Context({}, os.getcwd(), accounts.find(f"{os.getuid()}:{os.getgid()}"))
        for described in filter(None, _steps(context, json.loads(sys.argv[1]))):
            print(json.dumps(described))
    except Exception as error:
        reset = as_reset(error)
        sys.exit(f"{reset.kind}\n{reset}")


def _steps(own: Context, request: Request) -> Steps:
    action, user = request["action"], request["user"]
    context, path = locate(own, request["path"], user)
    if action in ("remove", "move"):
        _require_movable(path, action)
    path = _tidy(path)
    if action == "remove":
        yield from _remove(path)
        return
    describer = _Describer()
    if action == "list":
        yield from describer.tree(path, request["depth"])
        return
    if action == "make_folder":
        if not request["exist_ok"] and os.path.isdir(path):
            raise Reset(f"the folder {path} already exists", "AlreadyExists")
        context.make_folder(path)
    elif action == "move":
        source, path = path, _tidy(locate(own, request["destination"], user)[1])
        yield from _move(context, source, path)
    yield describer.entry(path)


def _tidy(path: str) -> str:
    """Without `.` and spare slashes. `..` stays, since what it means depends on links."""
    return "/" + "/".join(part for part in path.split("/") if part not in ("", "."))


def _require_movable(path: str, action: str) -> None:
    # In an overlay, every plain file has another device than its folder, which `ismount` takes for a mount.
    is_mount = os.path.isdir(path) and os.path.ismount(_tidy(path))
    if os.path.basename(path.rstrip("/")) in ("", ".", "..") or is_mount:
        raise Reset(f"cannot {action} {path}: it is a mount point, or ends in . or ..", "InvalidArgument")


class _Describer:
    def __init__(self) -> None:
        self._users, self._groups = accounts.names(accounts.USERS), accounts.names(accounts.GROUPS)

    def entry(self, path: str) -> Request:
        status, target = os.lstat(path), None
        if stat.S_ISLNK(status.st_mode):
            target = _text(os.readlink(path))
            with suppress(OSError):  # A broken link describes itself.
                status = os.stat(path)
        return {
            "path": _text(path),
            "mode": status.st_mode,
            "size": status.st_size,
            "uid": status.st_uid,
            "gid": status.st_gid,
            "owner": self._users.get(status.st_uid, str(status.st_uid)),
            "group": self._groups.get(status.st_gid, str(status.st_gid)),
            "modified": status.st_mtime,
            "link_target": target,
        }

    def tree(self, folder: str, depth: int) -> Steps:
        for name in sorted(os.listdir(folder)):
            with suppress(FileNotFoundError):  # It went while we listed.
                yield (described := self.entry(path := os.path.join(folder, name)))
                if depth > 1 and stat.S_ISDIR(described["mode"]) and described["link_target"] is None:
                    yield from self.tree(path, depth - 1)


def _text(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _remove(path: str) -> Steps:
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
        return
    for _, folders, others, parent in os.fwalk(path, topdown=False):
        for name in others:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=parent)
            yield None
        for name in folders:
            try:
                os.rmdir(name, dir_fd=parent)
            except NotADirectoryError:  # A link to a folder.
                os.unlink(name, dir_fd=parent)
            yield None
    os.rmdir(path)


def _move(context: Context, source: str, destination: str) -> Steps:
    os.lstat(source)  # Before any folder is made.
    if destination.startswith(source + "/"):
        raise Reset(f"cannot move {source} into itself", "InvalidArgument")
    context.make_folder(parent := os.path.dirname(destination))
    if _rename(source, destination):
        return
    staged = os.path.join(parent, f".ax-move-{os.urandom(8).hex()}")
    try:
        yield from _copy(source, staged)
        if not _rename(staged, destination):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV), destination)
    finally:
        with suppress(FileNotFoundError):
            list(_remove(staged))
    yield from _remove(source)


def _rename(source: str, destination: str) -> bool:
    """False if they are on different file systems."""
    try:
        os.rename(source, destination)
    except OSError as error:
        if error.errno == errno.EXDEV:
            return False
        error.filename = destination
        raise
    return True


def _copy(source: str, copy: str) -> Steps:
    status = os.lstat(source)
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(copy, 0o700)
        for name in os.listdir(source):
            yield from _copy(os.path.join(source, name), os.path.join(copy, name))
    elif stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(source), copy)
    elif stat.S_ISREG(status.st_mode):
        with open(source, "rb", buffering=0) as reader, open(copy, "xb") as writer:
            os.fchmod(writer.fileno(), 0o600)
            while data := reader.read(_COPY_STEP):
                writer.write(data)
                yield None
    else:
        raise Reset(
            f"{source} is a special file, which cannot move to another file system", "InvalidArgument"
        )
    if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
        os.lchown(copy, status.st_uid, status.st_gid)
    if not stat.S_ISLNK(status.st_mode):
        os.chmod(copy, stat.S_IMODE(status.st_mode))
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
    yield None
