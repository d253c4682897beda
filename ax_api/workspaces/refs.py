"""Turns branches and tags into commits.

One `ls-refs` request does it for most hosts. Where that fails, `git ls-remote` runs in a sandbox: it also
knows older protocols and redirects, and gives git's own reason for a failure.
"""

from __future__ import annotations

import asyncio
import re
from contextlib import suppress

from ax_api.resources.control import ROLE_LABEL, Control, call, if_found, workspace_label
from ax_api.workspaces.execution import (
    GIT,
    GIT_ENVIRONMENT,
    LINGER_SECONDS,
    Finished,
    PreparationFailed,
    execute,
)
from ax_api.workspaces.plan import Remote, Revision, clone_access, digest
from substrate.errors import AlreadyExists, Error
from substrate.proto import control_pb2 as pb
from substrate.system.singleflight import SingleFlight

RESOLVER_TTL = 3600
LIST_SECONDS = 60
QUICK_SECONDS = 5
RETRY_DELAYS = (0.3, 1.0)

_FLUSH, _DELIMITER = b"0000", b"0001"
_REF_LINE = re.compile(r"([0-9a-f]{40}) (\S+)(?: symref-target:(\S+))?(?: peeled:([0-9a-f]{40}))?\n?")


def _spellings(ref: str) -> tuple[str, ...]:
    return (f"refs/heads/{ref}", f"refs/tags/{ref}", ref, f"refs/{ref}")


def ls_refs_command(ref: str) -> bytes:
    def packet(text: str) -> bytes:
        return b"%04x%s\n" % (len(text.encode()) + 5, text.encode())

    arguments = ["peel", "symrefs", *(f"ref-prefix {name}" for name in _spellings(ref or "HEAD"))]
    return packet("command=ls-refs") + _DELIMITER + b"".join(map(packet, arguments)) + _FLUSH


def as_listing(reply: bytes) -> str:
    """A reply to `ls-refs` as `git ls-remote --symref` prints it. Raises ValueError unless it is whole."""
    lines, start = [], 0
    while size := int(reply[start : start + 4], 16):
        if size < 4 or not (line := _REF_LINE.fullmatch(reply[start + 4 : start + size].decode())):
            raise ValueError("not a list of refs")
        commit, name, target, peeled = line.groups()
        lines += [f"ref: {target}\t{name}"] * bool(target) + [f"{peeled or commit}\t{name}"]
        start += size
    if reply[start:] != _FLUSH:
        raise ValueError("not a list of refs")
    return "\n".join(lines)


def pick_revision(remote: Remote, listing: str) -> Revision:
    """Reads the output of `git ls-remote --symref`. A branch wins over a tag, as in `git clone`."""
    rows = [line.split("\t", 1) for line in listing.splitlines() if "\t" in line]
    commits = {name: value for value, name in rows if re.fullmatch("[0-9a-f]{40,64}", value)}
    if remote.ref in ("", "HEAD"):
        targets = (
            value.removeprefix("ref: ") for value, name in rows if name == "HEAD" and value[:4] == "ref:"
        )
        return Revision(commits.get("HEAD", ""), next(targets, "HEAD"))
    for ref in _spellings(remote.ref):
        if ref in commits:
            return Revision(commits.get(f"{ref}^{{}}", commits[ref]), ref)
    if re.fullmatch("[0-9a-fA-F]{4,39}", remote.ref):
        return Revision(remote.ref.lower())
    raise PreparationFailed("CloneFailed", f"{remote.url} has no branch or tag named {remote.ref!r}")


class Resolver:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._singleflight: SingleFlight[Revision] = SingleFlight(LINGER_SECONDS)

    async def resolve(self, atespace: str, workspace: str, remote: Remote, timeout: float) -> Revision:
        """What the ref names now. Tasks that arrive during one look-up share the next."""
        if re.fullmatch("[0-9a-fA-F]{40}", remote.ref):
            return Revision(remote.ref.lower())
        timeout = min(timeout, LIST_SECONDS)
        return await self._singleflight.join_next(
            (atespace, remote, timeout), lambda: self._look_up(atespace, workspace, remote, timeout)
        )

    async def close(self) -> None:
        await self._singleflight.close()

    async def _look_up(self, atespace: str, workspace: str, remote: Remote, timeout: float) -> Revision:
        with suppress(Error, ValueError):
            return pick_revision(remote, await self._ask(atespace, remote, min(timeout, QUICK_SECONDS)))
        done = await self._list(atespace, workspace, remote, timeout)
        for delay in RETRY_DELAYS:
            if done.code and not done.timed_out:
                await asyncio.sleep(delay)
                done = await self._list(atespace, workspace, remote, timeout)
        if done.timed_out:
            raise PreparationFailed("CloneFailed", f"{remote.url} did not answer within {timeout:g} s")
        if done.code:
            raise PreparationFailed(
                "CloneFailed", f"{remote.url}: {done.stderr.decode(errors='replace').strip()}"
            )
        return pick_revision(remote, done.stdout.decode(errors="replace"))

    async def _ask(self, atespace: str, remote: Remote, timeout: float) -> str:
        command = ls_refs_command(remote.ref)
        request = pb.RepositoryRequest(atespace=atespace, repository=remote.route(), command=command)
        return as_listing((await call(self._control.ReadRepository(request, timeout=timeout))).data)

    async def _list(self, atespace: str, workspace: str, remote: Remote, timeout: float) -> Finished:
        actor = pb.Ref(atespace=atespace, name=f"ax-refs-{digest(remote.url, remote.secret)[:20]}")
        patterns = [remote.ref, f"{remote.ref}^{{}}"] if remote.ref else ["HEAD"]
        start = pb.StartProcessRequest(
            actor=actor,
            command=[GIT, "ls-remote", "--symref", "--", remote.url, *patterns],
            env=GIT_ENVIRONMENT,
            timeout=timeout,
        )
        if done := await if_found(execute(self._control, start)):
            return done
        create = pb.CreateActorRequest(
            atespace=atespace,
            name=actor.name,
            spec=pb.ActorSpec(access=clone_access([remote])),
            labels={ROLE_LABEL: "resolver"} | workspace_label(workspace),
            ttl=RESOLVER_TTL,
        )
        with suppress(AlreadyExists):
            await call(self._control.CreateActor(create))
        return await execute(self._control, start)
