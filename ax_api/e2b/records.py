"""What an E2B sandbox is besides an actor: its id, and a record in the actor's annotations. No I/O."""

from __future__ import annotations

import hashlib
import re
import secrets
import time
from typing import Any

import msgspec

from ax_api.e2b.network import Network
from substrate import ActorInfo
from substrate.errors import NotFound

RECORD = "e2b.dev/sandbox"  # An annotation, and a label that every sandbox has.
LABEL_VALUE = "v1"
ATESPACE_LABEL = "e2b.dev/atespace"
ID = "[0-9a-f]{41}"
ENVD_PORT = 49983
# SDKs refuse, by this, what later versions added and we lack: file metadata, and entries in watch events.
ENVD_VERSION = "0.5.7"


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """Stored as JSON: add fields with defaults."""

    template: str
    alias: str
    user: str
    cwd: str
    env: dict[str, str]
    metadata: dict[str, str]
    cpu_count: int
    memory: int
    timeout: int  # As at its creation.
    auto_pause: bool = False
    auto_resume: bool = False
    paused_retention: int | None = None
    internet: bool | None = None
    network: Network | None = None

    @property
    def on_expiry(self) -> str:
        return "suspend" if self.auto_pause else "delete"

    def annotation(self, **changes: Any) -> dict[str, str]:
        return {RECORD: msgspec.json.encode(msgspec.structs.replace(self, **changes)).decode()}


def record_of(actor: ActorInfo) -> Record | None:
    """None unless the actor is a sandbox. A copy made by `ax fork` has a record, but no sandbox's id."""
    if actor.state == "Deleting" or not is_id_in(actor.name, actor.atespace):
        return None
    try:
        return msgspec.json.decode(actor.annotations.get(RECORD, ""), type=Record)
    except msgspec.DecodeError:
        return None


def new_id(atespace: str) -> str:
    """The actor's name. Later ones sort first, as E2B lists them, and the end says where to find it."""
    return f"{16**11 - time.time_ns() // 10**6:011x}{secrets.token_hex(11)}{short_digest(atespace)}"


def is_id_in(id: str, atespace: str) -> bool:
    return bool(re.fullmatch(ID, id)) and atespace_digest(id) == short_digest(atespace)


def atespace_digest(id: str) -> str:
    return id[-8:]


def short_digest(text: str, length: int = 8) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def not_found(id: str) -> NotFound:
    return NotFound(f"The sandbox {id[:80]} was not found")  # SDKs look for these words.
