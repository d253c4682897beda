"""Finds what a `templateID` names: a snapshot, a template or an image."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ax_api.e2b import snapshots
from ax_api.e2b.interpreter import template as interpreter
from ax_api.e2b.templates import catalog
from ax_api.e2b.web import Failure
from substrate import aio
from substrate.errors import InvalidArgument, NotFound
from substrate.model import image_names
from substrate.proto import control_pb2 as pb

ACTORS_FOLDER = "."  # The actor's own working directory.


@dataclass(frozen=True)
class Source:
    id: str
    alias: str
    options: dict[str, Any]  # For `client.create`.
    user: str = ""  # Empty: the actor's own.
    cwd: str = ""  # Empty: the home of each command's user.
    env: dict[str, str] = field(default_factory=dict)  # For each command.


async def find(client: aio.Client, id: str) -> Source:
    for lookup in (_snapshot, _template, _image):
        with suppress(NotFound, InvalidArgument):  # It is not of that kind, or no name that one could have.
            return await lookup(client, id)
    if id == interpreter.NAME:
        raise NotFound(f"template {id!r} not found: make it with `ax e2b interpreter -a {client.atespace}`")
    raise NotFound(
        f"template {id[:200]!r} not found: "
        f'atespace "{client.atespace}" has no snapshot, template or image of that name'
    )


async def _snapshot(client: aio.Client, id: str) -> Source:
    template = await client.template(snapshots.template_name(id))
    if not (saved := snapshots.snapshot_of(template)):
        raise NotFound(id)
    return Source(
        saved.id, saved.id if saved.named else "", _options(template), saved.user, saved.cwd, saved.env
    )


async def _template(client: aio.Client, id: str) -> Source:
    template = await client.template(id)
    rules = {"egress": list(template.spec.access.egress)} if template.spec.access.egress else {}
    return Source(id, id, _options(template) | rules, cwd=ACTORS_FOLDER)


async def _image(client: aio.Client, id: str) -> Source:
    name, tag = catalog.split(id)
    if (built_in := f"{name}:{'latest' if tag == catalog.DEFAULT_TAG else tag}") in image_names.BUILT_IN:
        if built_in == image_names.DEFAULT:
            return Source(id, id, {"image": image_names.PREFIX + built_in}, cwd=ACTORS_FOLDER)
        # As the image's USER, it gives way to root on a cluster where `user` would not own its home.
        return Source(id, id, {"image": f"{image_names.PREFIX}{name}:user"})
    if not (found := await catalog.find(client, id)):
        if catalog.is_build_id(tag):  # On these words, Harbor waits for the build.
            raise Failure(404, f"the build {tag} of template {name[:200]!r} does not exist, or is not ready")
        raise NotFound(id)
    origin = {"template": found.started} if found.started else {"image": found.image.reference}
    cwd = found.label(catalog.CWD) if found.label(catalog.BUILD) else ACTORS_FOLDER
    return Source(name, name, found.limits | origin, cwd=cwd)


def _options(template: pb.Template) -> dict[str, Any]:
    return {
        "template": template.name,
        "cpu": template.spec.cpu or None,
        "memory": template.spec.memory or None,
    }
