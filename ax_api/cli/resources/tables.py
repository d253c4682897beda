"""The table that `ax get` prints for each kind."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ax_api.cli.resources import kinds
from ax_api.cli.resources.labels import format_labels
from ax_api.cli.text import NONE, age, since, table
from ax_api.resources.status import reason
from substrate.model.units import format_size
from substrate.proto import control_pb2 as pb

Columns = dict[str, Callable[[Any], object]]


def phase(task: Any) -> str:
    return str(task.status.phase or "Pending")


def size(count: int) -> str:
    """A size as one word, so that a script can split the row at spaces."""
    return format_size(count).replace(" ", "")


def tier(resident: pb.Resident) -> str:
    """Running or frozen; or, if it is on its way in or out, its state."""
    return "frozen" if resident.frozen and resident.state == "Running" else resident.state.lower()


def resident_cells(resident: pb.Resident) -> tuple[object, ...]:
    """The cells under RESIDENT_HEADER."""
    unsaved = "yes" if resident.unsaved else "no"
    return tier(resident), f"{resident.cpu:.2f}", size(resident.resident_memory), unsaved, resident.priority


def _use(quota: Any, name: str, show: Callable[[int], str] = str) -> str:
    limit = show(getattr(quota.limits, name)) if quota.limits.HasField(name) else "-"
    return f"{show(getattr(quota.used, name))}/{limit}"


RESIDENT_HEADER = ("TIER", "CPU", "MEMORY", "UNSAVED", "PRIORITY")

_AX: Columns = {"NAME": lambda r: r.metadata.name, "ATESPACE": lambda r: r.metadata.atespace}
_CONTROL: Columns = {"NAME": lambda r: r.name, "ATESPACE": lambda r: r.atespace}
_AGE: Columns = {"AGE": lambda r: since(r.created_at)}
_COLUMNS: dict[kinds.Kind, Columns] = {
    kinds.TASK: {
        **_AX,
        "PHASE": phase,
        "ACTOR": lambda task: task.status.actor,
        "WORKER-IP": lambda task: task.status.worker_ip,
        "AGE": lambda task: since(task.metadata.creation_timestamp.seconds),
        "REASON": lambda task: "AwaitingApproval" if task.status.pending_approval.id else reason(task.status),
        "EXIT-CODE": lambda task: task.status.exit_code if task.status.HasField("exit_code") else "",
        "ATTEMPTS": lambda task: task.status.attempts,
        "TOKENS": lambda task: task.status.usage.prompt_tokens + task.status.usage.completion_tokens,
    },
    kinds.APPROVAL: {
        **_CONTROL,
        "ID": lambda approval: approval.id,
        "ASKED-BY": lambda approval: "gateway" if approval.host else "agent",
        "AGE": lambda approval: since(approval.requested_at.seconds),
        "ACTION": lambda approval: approval.action,
    },
    kinds.GATEWAY: {
        **_AX,
        "LISTENERS": lambda g: ",".join(f"{one.port}/{one.protocol}" for one in g.spec.listeners),
        "EGRESS-HOSTS": lambda g: ",".join(rule.host for rule in g.spec.egress.allowlist.hosts),
    },
    kinds.WORKSPACE: {
        **_AX,
        "GIT-REPOS": lambda workspace: len(workspace.spec.git),
        "MCP-SERVERS": lambda workspace: len(workspace.spec.mcp.servers),
    },
    kinds.MODEL: {**_AX, "PROVIDER": lambda m: m.spec.provider, "MODEL": lambda m: m.spec.model},
    kinds.SECRET: {**_CONTROL, "KEYS": lambda secret: ",".join(sorted(secret.keys)), **_AGE},
    kinds.ACTOR: {
        **_CONTROL,
        "STATE": lambda actor: actor.state,
        "CLASS": lambda actor: actor.sandbox_class,
        "WORKER": lambda actor: actor.worker,
        "GENERATION": lambda actor: actor.generation,
        "HELD": lambda actor: format_size(actor.held_bytes),
        **_AGE,
    },
    kinds.TEMPLATE: {
        **_CONTROL,
        "CLASS": lambda template: template.spec.sandbox_class or "gvisor",
        "IMAGE": lambda template: template.spec.image or "<default>",
        "GOLDEN": lambda template: str(template.golden).lower(),
        **_AGE,
    },
    kinds.IMAGE: {
        **_CONTROL,
        "DIGEST": lambda image: image.digest[:12],
        "LAYERS": lambda image: image.layers,
        "SIZE": lambda image: size(image.size),
        **_AGE,
    },
    kinds.QUOTA: {
        "ATESPACE": lambda quota: quota.atespace,
        "RUNNING": lambda quota: _use(quota, "running"),
        "MEMORY": lambda quota: _use(quota, "memory", size),
        "WAITING": lambda quota: quota.waiting,
        "ACTORS": lambda quota: _use(quota, "actors"),
        "STORAGE": lambda quota: _use(quota, "storage", size),
        "TOKENS": lambda quota: _use(quota, "tokens"),
    },
    kinds.WORKER: {
        "NAME": lambda worker: worker.name,
        "STATUS": lambda worker: "Draining" if worker.draining else "Ready",
        "SLOTS": lambda worker: worker.slots,
        "RUNNING": lambda worker: worker.running,
        "FROZEN": lambda worker: worker.frozen,
        "WAITING": lambda worker: worker.waiting_for_slot + worker.waiting_for_save,
        "MEMORY": lambda worker: f"{size(worker.memory_used)}/{size(worker.memory_capacity)}",
        "OLDEST-UNSAVED": lambda worker: age(worker.oldest_unsaved) if worker.oldest_unsaved else "",
        "NODE": lambda worker: worker.node,
        "ADDRESS": lambda worker: worker.address,
    },
}


def resource_table(
    kind: kinds.Kind,
    resources: Sequence[Any],
    show_labels: bool = False,
    without: Sequence[str] = (),
    gap: int = 3,
) -> list[str]:
    return table(resource_rows(kind, resources, show_labels, without), gap)


def resource_rows(
    kind: kinds.Kind, resources: Sequence[Any], show_labels: bool = False, without: Sequence[str] = ()
) -> list[list[str]]:
    """The header, and then the cells of each resource."""
    columns = {title: cell for title, cell in _COLUMNS[kind].items() if title not in without}
    if show_labels:
        columns = {**columns, "LABELS": lambda resource: format_labels(kind.labels(resource))}
    rows = [[str(cell(resource)) or NONE for cell in columns.values()] for resource in resources]
    return [list(columns), *rows]
