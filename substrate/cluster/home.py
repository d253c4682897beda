"""AX_HOME: a cluster's key, token, address and logs."""

from __future__ import annotations

import hashlib
import hmac
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from substrate.errors import SetupError

MIN_KEY_BYTES = 32
BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.key_file = path / "key"
        self.server_file = path / "server"
        self.log_file = path / "logs" / "server.log"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the home, which one server at a time may use."""
        self.create()
        try:
            with FileLock(self.path / "lock", blocking=False, thread_local=False):
                try:
                    yield
                finally:
                    self.server_file.unlink(missing_ok=True)
        except Timeout:
            raise SetupError(
                f"a cluster already runs in {self.path}: stop it with `ax down`, or choose another AX_HOME"
            ) from None

    def is_claimed(self) -> bool:
        try:
            with FileLock(self.path / "lock", blocking=False):
                return False
        except Timeout:
            return True

    def create(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.chmod(0o700)
            self.log_file.parent.mkdir(exist_ok=True)
        except OSError as error:
            raise SetupError(f"cannot use {self.path} as AX_HOME: {error.strerror}") from None

    def token(self, shared_key: bytes = b"") -> str:
        """The administrator's token. Servers that make theirs from the same `shared_key` get the same one."""
        file = self.path / "token"
        if not file.exists():
            derived = shared_key and hmac.new(shared_key, b"administrator's token", "sha256").hexdigest()
            write_durably(file, derived or secrets.token_urlsafe(32))
        if not (token := file.read_text(encoding="utf-8-sig").strip()):
            raise SetupError(f"{file} is empty: delete it to get a new token")
        return token


def lock_folder(folder: Path, program: str) -> BaseFileLock:
    """Make a private folder for Redis or Ray, and return its lock, acquired."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
        return FileLock(folder / "owner.lock", thread_local=False).acquire(blocking=False).lock
    except Timeout:
        raise SetupError(
            f"a running cluster already uses the {program} in {folder}. "
            "Stop it with `ax down`, or choose another AX_HOME."
        ) from None
    except OSError as error:
        raise SetupError(f"cannot keep {program}'s data in {folder}: {error.strerror}") from None


def read_key(file: Path) -> bytes:
    """Derive the key from a file of any secret bytes, ignoring a BOM and surrounding whitespace."""
    try:
        material = file.read_bytes().removeprefix(BYTE_ORDER_MARK).strip()
    except OSError as error:
        raise SetupError(f"cannot read the key file {file}: {error.strerror}") from None
    if len(material) < MIN_KEY_BYTES:
        raise SetupError(
            f"the key file {file} holds under {MIN_KEY_BYTES} bytes: make one with `openssl rand -hex 32`"
        )
    return hashlib.sha256(material).digest()


def write_durably(file: Path, line: str) -> None:
    draft = file.with_suffix(".draft")
    with open(draft, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
        print(line, file=output, flush=True)
        os.fsync(output.fileno())
    draft.rename(file)
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
