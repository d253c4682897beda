"""The build context: the folder that COPY reads, less what its .dockerignore leaves out."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from tarfile import TarInfo
from typing import IO

from blake3 import blake3
from e2b_dockerfile_utils import PatternMatcher

from substrate.client.arguments import Text
from substrate.client.build import dockerfile
from substrate.client.build.steps import Files
from substrate.errors import InvalidArgument
from substrate.guest.build import StepError, sources

DEFAULT_NAMES = ("Dockerfile", "dockerfile", "Containerfile")
MAX_DOCKERFILE_BYTES = 4 << 20


class Context:
    """A relative `file` is looked for in the context, and then in the working directory."""

    def __init__(self, folder: Text, file: Text | IO[bytes] | IO[str] | None) -> None:
        self.root = Path(folder).expanduser().resolve()
        if not self.root.is_dir():
            raise InvalidArgument(f"the build context must be a folder, and {os.fspath(folder)!r} is not one")
        ignore_files = [self.root / ".dockerignore"]
        if file is None or isinstance(file, str | os.PathLike):
            path = self._find(file)
            ignore_files.insert(0, path.with_name(f"{path.name}.dockerignore"))
            with path.open("rb") as opened:
                self.dockerfile = _read(opened, path.name)
        else:
            self.dockerfile = _read(file, DEFAULT_NAMES[0])
        self._ignored = _ignored(next((path for path in ignore_files if path.is_file()), None))

    def select(self, files: Files) -> Selection:
        """Raises ValueError if a file is missing or cannot be read."""
        try:
            entries = list(
                sources.select(str(self.root), files.patterns, self._ignored, parents=files.parents)
            )
        except OSError as error:
            raise ValueError(f"cannot read {error.filename}: {error.strerror}") from None
        except StepError as error:
            raise ValueError(f"{error} (the context is {self.root})") from None
        excluded = Excludes(files.excludes)
        return Selection([entry for entry in entries if not excluded.covers(entry.name)])

    def _find(self, file: Text | None) -> Path:
        given = None if file is None else Path(file).expanduser()
        candidates = [self.root / given, given] if given else [self.root / name for name in DEFAULT_NAMES]
        for path in candidates:
            if path.exists() and not path.is_dir():
                return path
        raise InvalidArgument(f"there is no Dockerfile at {candidates[0]}")


class Excludes:
    """The patterns of `--exclude`, which are relative to each source."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._matcher = PatternMatcher(list(patterns))

    def covers(self, name_in_stream: str) -> bool:
        name = name_in_stream.partition("/")[2]
        return bool(name and self._matcher.patterns) and self._matcher.matches(name)


class Selection:
    """Some files of the context. Their digest covers names, modes and content, and not times."""

    def __init__(self, entries: list[sources.Entry]) -> None:
        self._entries = entries
        self._digest = ""

    def digest(self) -> str:
        if not self._digest:
            for _, pieces in self.members():
                for _ in pieces:
                    pass
        return self._digest

    def members(self) -> Iterator[sources.Member]:
        """Reading them all sets the digest anew, so a step is cached under the files that it really got."""
        hasher = blake3()

        def hashed(entry: sources.Entry) -> Iterator[bytes]:
            for piece in sources.content(entry):
                hasher.update(piece)
                yield piece

        for entry in self._entries:
            member: TarInfo = sources.describe(entry)
            hasher.update(
                ascii((member.name, member.type, member.mode, member.size, member.linkname)).encode()
            )
            yield member, hashed(entry) if member.isreg() else ()
        self._digest = hasher.hexdigest()


def _read(file: IO[bytes] | IO[str], name: str) -> dockerfile.Dockerfile:
    content = file.read(MAX_DOCKERFILE_BYTES + 1)
    if len(content) > MAX_DOCKERFILE_BYTES:
        raise InvalidArgument(f"{name} is over the limit of {MAX_DOCKERFILE_BYTES >> 20} MiB")
    text = content if isinstance(content, str) else content.decode(errors="surrogateescape")
    return dockerfile.parse(text, name)


def _ignored(path: Path | None) -> PatternMatcher:
    try:
        text = path.read_text("utf-8-sig", "surrogateescape") if path else ""
        if "\0" in text:  # Its patterns would match nothing, and private files would go into the image.
            raise ValueError("it is not UTF-8 text")
        return PatternMatcher(text.split("\n"))
    except ValueError as error:
        raise InvalidArgument(f"{path}: {error}") from None
