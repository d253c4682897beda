"""Built templates, as named images. The tag `default` is the image's `latest`, and labels say the rest."""

from __future__ import annotations

import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from substrate import aio
from substrate.errors import InvalidArgument, NotFound
from substrate.model import image_names
from substrate.proto import control_pb2 as pb

DEFAULT_TAG = "default"
UNFINISHED = "e2b-unfinished"  # The name of an image until its start command is ready.
BUILD, CWD, CPUS, MEMORY, STARTED = (
    f"{image_names.OWN_LABELS}e2b-{each}" for each in ("build", "cwd", "cpus", "memory", "started")
)


@dataclass(frozen=True)
class Tagged:
    """One tag of a template. An image from `ax build` is one too."""

    name: str
    tag: str
    image: pb.Image

    @classmethod
    def of(cls, image: pb.Image) -> Tagged:
        name, _, tag = image.name.partition(":")
        return cls(name, DEFAULT_TAG if tag == "latest" else tag, image)

    def label(self, name: str) -> str:
        return self.image.config.labels.get(name, "")

    def number(self, name: str) -> int | None:
        return int(text) if (text := self.label(name)).isdecimal() else None

    @property
    def build_id(self) -> str:
        return self.label(BUILD) or str(uuid.UUID(self.image.digest[:32]))

    @property
    def started(self) -> str:
        """The saved template in which its start command runs, if it has one."""
        return f"e2b-{self.build_id}" if self.label(STARTED) else ""

    @property
    def limits(self) -> dict[str, Any]:
        """As keywords for `client.create`."""
        return {"cpu": self.number(CPUS), "memory": (self.number(MEMORY) or 0) << 20 or None}


def is_build_id(tag: str) -> bool:
    return re.fullmatch("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", tag) is not None


def split(reference: str) -> tuple[str, str]:
    """The name and tag of `NAME[:TAG]`. E2B ignores the case of names."""
    name, _, tag = reference.strip().partition(":")
    return name.lower(), tag or DEFAULT_TAG


def image_name(name: str, tag: str) -> str:
    return image_names.parse_new_name(f"{name}:{'latest' if tag == DEFAULT_TAG else tag}")


async def everything(client: aio.Client) -> list[Tagged]:
    """The newest first."""
    images = sorted(await client.images(), key=lambda image: -image.created_at)
    return [each for each in map(Tagged.of, images) if each.name != UNFINISHED]


async def tags_of(client: aio.Client, name: str) -> list[Tagged]:
    return [each for each in await everything(client) if each.name == name.lower()]


async def find(client: aio.Client, reference: str) -> Tagged | None:
    """What `NAME`, `NAME:TAG` or `NAME:BUILD_ID` names."""
    name, tag = split(reference)
    with suppress(InvalidArgument, NotFound):
        return Tagged.of(await client.image(image_name(name, tag)))
    if is_build_id(tag):
        return next((each for each in await tags_of(client, name) if each.build_id == tag), None)
    return None


async def assign(client: aio.Client, image: pb.Image, name: str, tags: list[str]) -> None:
    names = [image_name(name, tag) for tag in tags]
    before = await tags_of(client, name)
    for each in names:
        await client.pull_image(image.reference, each)
    await _release(client, before)


async def remove(client: aio.Client, tags: list[Tagged]) -> None:
    for each in tags:
        with suppress(NotFound):
            await client.delete_image(each.image.name)
    await _release(client, tags)


async def _release(client: aio.Client, earlier: list[Tagged]) -> None:
    """Delete the saved templates that these had, and that no tag has now."""
    if saved := {each.started for each in earlier} - {""}:
        for name in saved - {each.started for each in await everything(client)}:
            with suppress(NotFound):
                await client.delete_template(name)
