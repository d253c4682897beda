"""The store, Redis and key that an AX_HOME last ran with, in its file `backend.json`."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

import msgspec

from substrate.cluster.home import Home
from substrate.errors import SetupError
from substrate.model.settings import Settings

FILE = "backend.json"
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")  # In boto3's order.


class Remembered(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The file's content. Empty means the default. Paths inside the home are relative, so it can move."""

    binding: str  # The id that the store and Redis share. It is the same wherever they are moved to.
    store: str = ""
    s3_endpoint: str = ""
    instance_role: bool = False
    redis: str = ""  # With its password, so the file is as private as the key beside it.
    key_file: str = ""

    @classmethod
    def of(cls, settings: Settings, binding: str) -> Remembered:
        endpoint = next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), "")
        return cls(
            binding,
            _relative(settings.store, settings.home),
            endpoint if settings.store.startswith("s3://") else "",
            settings.instance_role,
            settings.redis,
            _relative(settings.key_file, settings.home),
        )

    @classmethod
    def read(cls, home: str) -> Remembered | None:
        file = Path(home) / FILE
        try:
            return msgspec.json.decode(file.read_text(encoding="utf-8-sig"), type=cls)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise SetupError(f"cannot read {file}: {error.strerror}") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise SetupError(
                f"{file} is damaged ({error}): delete it, and give --store, --redis and --key-file once more"
            ) from None

    def export_endpoint(self, settings: Settings) -> None:
        """Set AWS_ENDPOINT_URL for us and our workers. Without it the store's URL means a bucket at AWS."""
        given = any(name in os.environ for name in _ENDPOINT_VARIABLES)
        if self.s3_endpoint and settings.store == self.store and not given:
            os.environ["AWS_ENDPOINT_URL"] = self.s3_endpoint


def with_remembered(settings: Settings) -> Settings:
    """`settings`, with remembered values in place of those not given."""
    earlier = Remembered.read(settings.home) or Remembered("")
    return replace(
        settings,
        store=settings.store or _absolute(earlier.store, settings.home),
        instance_role=settings.instance_role or (earlier.instance_role and not settings.store),
        redis=settings.redis or earlier.redis,
        key_file=settings.key_file or _absolute(earlier.key_file, settings.home),
    )


def require_known_backend(settings: Settings) -> None:
    """Refuse to start afresh in a home that has run but has no `backend.json`, as those of 0.1.0."""
    home = Home(Path(settings.home))
    if (home.path / FILE).exists() or not home.log_file.with_name("ray-driver.log").exists():
        return
    own = {"--store": (settings.store, "store/header.json"), "--redis": (settings.redis, "redis")}
    if missing := [
        flag for flag, (given, entry) in own.items() if not (given or (home.path / entry).exists())
    ]:
        raise SetupError(
            f"a cluster has run in {home.path} with {' and '.join(missing)}: give the same once more, and it "
            "is remembered. For a new cluster, choose another AX_HOME"
        )


def _relative(path: str, home: str) -> str:
    return str(Path(path).relative_to(home)) if path and Path(path).is_relative_to(home) else path


def _absolute(path: str, home: str) -> str:
    return path if not path or "://" in path else str(Path(home) / path)
