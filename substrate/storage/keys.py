"""The name of every Redis key that substrate and ax_api use, and what it holds.

The names are a stored format and must not change. The scheduler's own keys are in `scheduler.records`.
All share one hash tag, so a script may use any of them together.
"""

from __future__ import annotations

from scheduler.records.prefix import KEY_PREFIX
from scheduler.records.prefix import NOT_A_RECORD as _NOT_A_RECORD

ALL_RECORDS = f"{KEY_PREFIX}*"  # A pattern for the keys that backups and restores cover.
VERSION = f"{KEY_PREFIX}version"  # The version of the records as a whole.

PEER_HUB = f"{_NOT_A_RECORD}peer-hub"  # The address at which peers link to the leader.
PEERS = f"{_NOT_A_RECORD}peers"  # The names of the peers that may be serving requests.

# Hashes from "ATESPACE/NAME" to a record, by kind.
TABLES = {
    kind: f"{KEY_PREFIX}{kind}s" for kind in ("template", "image", "build-step", "token", "quota", "secret")
}

# The catalog of the snapshot store. docs/internals/snapshot-format.md has the fields.
STORE_STATE = f"{KEY_PREFIX}store:state"  # Its version, identity and counters.
STORE_WRITERS = f"{KEY_PREFIX}store:writers"  # Writer -> the highest serial number that it registered.
STORE_SNAPSHOTS = f"{KEY_PREFIX}store:snapshots"  # Each registered snapshot.
STORE_PACKS = f"{KEY_PREFIX}store:packs"  # Each pack's size and use.
STORE_CONDEMNED = f"{KEY_PREFIX}store:condemned"  # Packs that are to be deleted.
STORE_SPARSE = f"{KEY_PREFIX}store:sparse"  # Packs that are half unused.
LAST_COLLECTION = f"{KEY_PREFIX}last-collection"  # When garbage was last collected thoroughly.

# What a worker needs in order to restore another's RAM images.
RUNSC_BUILDS = f"{KEY_PREFIX}runsc-builds"  # The `build_id` of each build in the store -> its `binary_id`.
CPU_FEATURES = f"{KEY_PREFIX}cpu-features"  # CPU label -> its features.

# Model calls.
USAGE = f"{KEY_PREFIX}usage"  # Actor -> its usage record.
USAGE_STATE = f"{KEY_PREFIX}usage-state"  # `writer`, `indexed`, `cursor`, and each `report:PROXY`.
TOKEN_ACCOUNTS = f"{KEY_PREFIX}token-accounts"  # Account -> tokens spent.
TOKEN_MEMBERS = f"{KEY_PREFIX}token-members"  # A sorted set of "ACCOUNT\0ACTOR".
ATESPACE_TOKENS = f"{KEY_PREFIX}atespace-tokens"  # "ATESPACE/" -> tokens spent, for its quota.
TOKEN_TOTALS = f"{KEY_PREFIX}token-totals"  # "ATESPACE/" and a Model with labels -> its calls and tokens.
MODEL_CALLS = f"{KEY_PREFIX}model-calls"  # Id -> a call in progress.
KEPT_CALLS = f"{KEY_PREFIX}kept-calls"  # Actor -> encrypted replies that it has yet to read.
PROXY_KEPT_CALLS = f"{KEY_PREFIX}proxy-kept-calls"  # The same, for an embedded cluster's proxy.

# Traces. Their lines are in the store.
TRACE_HEADS = f"{KEY_PREFIX}traces:heads"  # "ATESPACE/NAME/OWNER" -> where its latest lines are.
TRACE_NAMES = f"{KEY_PREFIX}traces:names"  # "ATESPACE/NAME" -> the owner of its latest trace.
TRACES_UNSAVED = f"{KEY_PREFIX}traces:unsaved"  # The traces that have lines only in the leader's memory.
TRACES_WITH_PEERS = f"{_NOT_A_RECORD}traces-with-peers"  # "TRACE PEER", for lines that wait for a leader.
TRACE_STATE = f"{KEY_PREFIX}traces:state"  # `writer`, and up to when lines have `expired` and been `deleted`.
TRACE_BACKUPS = f"{KEY_PREFIX}traces:backups"  # Backup -> the time of the oldest segment that it may name.

# The AX API.
API_CLOCK = f"{KEY_PREFIX}api:clock"  # A counter that orders the indexes.
API_CHANGES = f"{KEY_PREFIX}api:changes"  # A pub/sub channel, not a key: the resources that change.
API_WORK = f"{KEY_PREFIX}api:work"  # A stream of resources to reconcile.
API_LATER = f"{KEY_PREFIX}api:later"  # Resource -> when to queue it again.
API_TIMERS = f"{KEY_PREFIX}api:timers"  # Task -> its next deadline, retry or removal.
API_ATTEMPTS = f"{KEY_PREFIX}api:attempts"  # Resource -> retries in a row.
API_CONTROLLERS = f"{KEY_PREFIX}api:controllers"  # Controller -> when its lease ends.
API_LOCKS = f"{KEY_PREFIX}api:locks"  # Resource -> the controller that has locked it.

BACKUPS = f"{KEY_PREFIX}backups"  # Name -> when it was taken.

# Fail-overs. `history` is the primary that last lost writes, `reason` stays until that is accepted, and
# `compared` is the primary that was last compared with the store.
LOST_WRITES = f"{_NOT_A_RECORD}lost-writes"
REACHED_EPOCHS = f"{_NOT_A_RECORD}reached-epochs"  # Actor -> the highest epoch that some process remembers.


def api_record(kind: str, atespace: str, name: str) -> str:
    """An AX resource or, with the kind "content", a prepared Workspace."""
    return f"{KEY_PREFIX}api:{kind}/{atespace}/{name}"


def api_index(kind: str, atespace: str) -> str:
    """A sorted set of the resources of one kind, in the order that they were saved."""
    return f"{KEY_PREFIX}api:index:{kind}:{atespace}"


def api_lineage(atespace: str, lineage: str) -> str:
    """The content digest of the newest preparation of some Workspaces."""
    return f"{KEY_PREFIX}api:lineage/{atespace}/{lineage}"


def backup_pins(name: str) -> str:
    """Snapshot -> its reference count when the backup was taken."""
    return f"{BACKUPS}:{name}"


def backup_images(name: str) -> str:
    """The digests of the images that the backup names, with spaces between them."""
    return f"{BACKUPS}:{name}:images"


def deleting_image(store_key: str) -> str:
    """While it exists, the store's copy of that image or layer may be being deleted."""
    return f"{_NOT_A_RECORD}deleting:{store_key}"


def write_count(client: str) -> str:
    """How many writes one client has made through Sentinel."""
    return f"{_NOT_A_RECORD}writes:{client}"
