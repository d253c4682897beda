"""The names of the images that a cluster keeps itself: `ax.internal/NAME[:TAG][@sha256:HEX]`."""

from __future__ import annotations

import re

from substrate.errors import InvalidArgument

PREFIX = "ax.internal/"
SCRATCH = "scratch"  # The empty image, as the base of another.
BUILT_IN = ("default:latest", "base:latest", "dev:latest", "base:user", "dev:user")
DEFAULT, BASE, DEV, BASE_AS_USER, DEV_AS_USER = BUILT_IN
MAX_LENGTH = 255
OWN_LABELS = "internal.ax."  # Labels that start so describe one image, and pass to none that is built on it.

_WORD = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_NAME = re.compile(rf"({_WORD}(?:/{_WORD})*)(?::(\w[\w.-]{{0,127}}))?", re.ASCII)


def is_internal(reference: str) -> bool:
    """Whether the reference is to this cluster, and so must never reach a registry."""
    return reference.strip().removeprefix("docker://").lower().startswith(PREFIX)


def parse_name(text: str) -> str:
    """`NAME:TAG`, from `[ax.internal/]NAME[:TAG]`."""
    name = text.strip().removeprefix(PREFIX)
    if len(name) > MAX_LENGTH or not (found := _NAME.fullmatch(name)):
        raise InvalidArgument(
            f"{text[:100]!r} is not an image name. Write NAME[:TAG] with NAME in lower case, such as app:v1"
        )
    return f"{found[1]}:{found[2] or 'latest'}"


def parse_new_name(text: str) -> str:
    """As `parse_name`, for a name that an atespace gives to an image or takes from it."""
    if (name := parse_name(text)) in BUILT_IN:
        raise InvalidArgument(f"{PREFIX}{name.partition(':')[0]} is built in: choose another name or tag")
    return name


def parse_reference(reference: str) -> tuple[str, str]:
    """The `NAME:TAG` of an internal reference, and its digest, which may be empty."""
    name, at, digest = reference.strip().partition("@")
    if at and not re.fullmatch("sha256:[0-9a-f]{64}", digest):
        raise InvalidArgument(f"{digest[:80]!r} is not a digest: write sha256: and 64 hex digits")
    return parse_name(name), digest.removeprefix("sha256:")


def by_digest(digest: str) -> str:
    return f"{PREFIX}image@sha256:{digest}"
