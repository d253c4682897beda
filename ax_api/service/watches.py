"""Follows many Tasks over one stream."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing

from ax_api.proto import ax_pb2 as ax
from ax_api.resources.records import Key, Records


async def watch_tasks(
    records: Records, atespace: str, labels: Mapping[str, str], names: Sequence[str]
) -> AsyncGenerator[ax.WatchTaskResponse]:
    sent: dict[Key, int] = {}  # A hash of each as it was last sent.
    is_synced, only = False, {Key.of(ax.Task, atespace, name) for name in names}
    async with aclosing(records.follow_all(ax.Task, atespace, only)) as changes:
        async for change in changes:
            if change is None:
                is_synced = True
                yield ax.WatchTaskResponse(action="SYNCED")
                continue
            key, record = change
            if record and labels.items() <= dict(record.resource.metadata.labels).items():
                before, sent[key] = sent.get(key), hash(record.resource.SerializeToString(deterministic=True))
                if sent[key] != before:
                    action = "INITIAL" if not is_synced else "ADDED" if before is None else "MODIFIED"
                    yield ax.WatchTaskResponse(task=record.resource, action=action)
            elif sent.pop(key, None) is not None:
                gone = ax.Task(metadata=ax.ObjectMeta(atespace=key.atespace, name=key.name))
                yield ax.WatchTaskResponse(task=gone, action="DELETED")
