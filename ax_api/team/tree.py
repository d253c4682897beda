"""Makes child Tasks, and passes what happens to a parent on to them.

A Task's record lists its descendants. They are listed before they are written, so the list may name Tasks
that do not exist, but misses none. Only the leader changes a tree, so a lock in memory orders the changes.
"""

from __future__ import annotations

import asyncio
import copy
import weakref
from collections.abc import Collection, Mapping
from contextlib import aclosing
from functools import partial

from ax_api.controller.attempt import Attempt, Superseded
from ax_api.controller.hooks import Hook
from ax_api.controller.reconcile import Requeue
from ax_api.controller.translation import gateway_rules
from ax_api.proto import ax_pb2 as ax
from ax_api.resources import edits, status, timers
from ax_api.resources.control import UID_LABEL, Control, if_found
from ax_api.resources.records import BATCH, Ancestor, Key, Records, TaskRecord, if_present, task_key
from ax_api.team import inheritance
from ax_api.team.inheritance import ancestors, as_ancestor, is_child
from ax_api.team.reports import Reports
from substrate.errors import AlreadyExists, Error, InvalidArgument, NotFound, PermissionDenied
from substrate.proto import control_pb2 as pb


class Tree(Hook):
    def __init__(self, records: Records, control: Control, reports: Reports) -> None:
        self._records, self._control, self._reports = records, control, reports
        self._locks: weakref.WeakValueDictionary[Ancestor, asyncio.Lock] = weakref.WeakValueDictionary()
        self._passed_on: dict[tuple[Key, bool], int] = {}  # A hash of what a parent's children last got.

    async def create(self, parent: TaskRecord, sent: ax.Task) -> tuple[ax.Task, bool]:
        """The child, and whether it is new. Asking again for the same child gives the same one."""
        try:
            child, is_new = await asyncio.shield(self._create(parent, sent))
        except Error:
            self._reports.children.labels("refused").inc()
            raise
        if is_new:
            self._reports.created(parent, sent.metadata.name)
        else:
            self._reports.children.labels("existing").inc()
        return child.resource, is_new

    async def add_forks(self, source: TaskRecord, forks: Mapping[Key, TaskRecord]) -> None:
        """Store the records of a Task's forks. Those of a child are children of the same parent."""
        async with self._lock(source):
            if line := ancestors(source):
                source = await self._current(source.resource.metadata.atespace, as_ancestor(source))
                await self._list(source.resource.metadata.atespace, line, [key.name for key in forks])
                for fork in forks.values():
                    fork.intent.parentage = copy.deepcopy(source.intent.parentage)
                    fork.intent.not_after, fork.resource.status.parent = source.intent.not_after, line[0].name
            await self._records.edit_all(ax.Task, {key: partial(_new, fork) for key, fork in forks.items()})

    async def child(self, parent: TaskRecord, name: str) -> TaskRecord:
        return _require_child(await self._records.get(ax.Task, _atespace(parent), name), parent, name)

    async def children(self, parent: TaskRecord) -> list[TaskRecord]:
        found = await self._read(_atespace(parent), _direct(parent))
        return [each for each in found if is_child(each, parent)]

    async def until_finished(self, parent: TaskRecord, name: str) -> TaskRecord:
        async with aclosing(self._records.follow(ax.Task, _atespace(parent), name)) as states:
            while True:
                child = _require_child(await anext(states), parent, name)
                if child.resource.status.phase in status.FINISHED:
                    return child

    async def delete(self, parent: TaskRecord, name: str) -> TaskRecord:
        def terminate(old: TaskRecord | None) -> TaskRecord:
            return edits.terminate(_require_child(old, parent, name))

        ending = await self._records.edit(ax.Task, _atespace(parent), name, terminate, "touched")
        return _require_child(ending, parent, name)

    async def before(self, attempt: Attempt) -> None:
        record = attempt.record
        if record.intent.parentage and record.progress.synced != record.intent.generation:
            await self._keep_within_ancestors(record)
        is_stopping = record.resource.spec.suspend or record.resource.status.phase == status.TERMINATING
        if record.intent.descendants and is_stopping:  # They need not wait until the parent has stopped.
            await self._pass_on(attempt, with_access=False)

    async def after(self, attempt: Attempt, actor: pb.Actor | None) -> None:
        if attempt.record.intent.descendants:
            await self._pass_on(attempt, with_access=True)

    async def before_removal(self, attempt: Attempt) -> None:
        if attempt.record.intent.descendants and await self.children(attempt.record):
            raise Requeue
        self._forget(attempt.record)

    async def _create(self, parent: TaskRecord, sent: ax.Task) -> tuple[TaskRecord, bool]:
        atespace, name = _atespace(parent), sent.metadata.name
        async with self._lock(parent):
            parent = await self._current(atespace, as_ancestor(parent))
            if existing := await self._records.get(ax.Task, atespace, name):
                return _require_same(existing, parent, sent), False
            theirs, named = parent.resource, f'task "{parent.resource.metadata.name}"'
            if not theirs.spec.children.max:
                raise PermissionDenied(f"{named} may have no children: that needs `spec.children.max`")
            access = await self._access(parent)
            if theirs.status.phase in status.FINISHED or parent.progress.expired or access is None:
                raise InvalidArgument(f"{named} is {theirs.status.phase}: only a running Task gets children")
            child = inheritance.new_child(sent, parent, access, await self._egress(sent.spec, theirs))
            self._forget(parent, unless=_inherited_state(parent))  # A controller may be about to save it.
            await self._list(atespace, ancestors(child), [name])
            await self._limit_label_sets(child, access)
            await self._records.edit(ax.Task, atespace, name, partial(_new, child))
        return child, True

    async def _limit_label_sets(self, child: TaskRecord, access: pb.Access) -> None:
        """Let a new child's labels have token totals only if its tree has room for them."""
        if (link := child.intent.parentage) and (digest := inheritance.label_set(child, access)):
            change = if_present(partial(inheritance.add_label_set, digest=digest))
            root = await self._records.edit(
                ax.Task, _atespace(child), link.ancestors[-1].name, change, "touched"
            )
            link.counts_labels = bool(root and digest in root.intent.label_sets)

    async def _egress(self, spec: ax.TaskSpec, parent: ax.Task) -> list[str]:
        """The rules of a child's Gateway, if that is not its parent's."""
        if (name := spec.gateway.name) in ("", parent.spec.gateway.name):
            return []
        if not (gateway := await self._records.get(ax.Gateway, parent.metadata.atespace, name)):
            raise PermissionDenied(f'there is no Gateway "{name}": name the parent\'s, or a narrower one')
        return gateway_rules(gateway.resource)

    async def _list(self, atespace: str, line: list[Ancestor], names: Collection[str]) -> None:
        """List new children of `line[0]` in it and its ancestors, if each has room. Requires the lock."""
        lists: dict[Key, dict[str, str]] = {}
        for ancestor in line:
            record = await self._current(atespace, ancestor)
            listed, limit = record.intent.descendants, record.resource.spec.children.max
            if len({*listed, *names}) > limit:
                found = await self._read(atespace, listed)
                alive = {each.resource.metadata.name for each in found if ancestor in ancestors(each)}
                listed = {name: parent for name, parent in listed.items() if name in alive}
            if len({*listed, *names}) > limit:
                raise PermissionDenied(
                    f'task "{ancestor.name}" has {len(listed)} descendants, and its `children.max` is {limit}'
                )
            lists[task_key(record.resource)] = listed | dict.fromkeys(names, line[0].name)
        changes = {key: if_present(partial(_set_descendants, listed)) for key, listed in lists.items()}
        await self._records.edit_all(ax.Task, changes, "touched")

    async def _keep_within_ancestors(self, child: TaskRecord) -> None:
        """A rerun, resume or edit may give a child more than its ancestors have by now."""
        found = await self._read(_atespace(child), [each.name for each in ancestors(child)])
        line = [each for each in found if as_ancestor(each) in ancestors(child)]

        def confine(stored: TaskRecord) -> TaskRecord:
            is_same = as_ancestor(stored) == as_ancestor(child)
            return inheritance.keep_within(stored, line) if is_same else stored

        if confine(copy.deepcopy(child)).intent != child.intent:
            _, atespace, name = task_key(child.resource)
            await self._records.edit(ax.Task, atespace, name, if_present(confine), "touched")
            raise Superseded

    async def _pass_on(self, attempt: Attempt, *, with_access: bool) -> None:
        parent, state = attempt.record, _inherited_state(attempt.record)
        if self._passed_on.get((attempt.key, with_access)) == state:
            return
        async with attempt.idle(), self._lock(parent):
            access = await self._access(parent) if with_access else None

            follow = partial(inheritance.pass_on, ancestor=parent, access=access)
            stored = await self._records.get(ax.Task, attempt.key.atespace, attempt.key.name)
            names = (stored or parent).intent.descendants
            keys = [Key.of(ax.Task, attempt.key.atespace, name) for name in names]
            for start in range(0, len(keys), BATCH):
                changes = dict.fromkeys(keys[start : start + BATCH], if_present(follow))
                await self._records.edit_all(ax.Task, changes, "touched")
            self._passed_on[attempt.key, with_access] = state

    def _forget(self, parent: TaskRecord, unless: int | None = None) -> None:
        """Have the parent's state passed on again, unless it was this one that its children got."""
        for key in ((task_key(parent.resource), with_access) for with_access in (False, True)):
            if self._passed_on.get(key, unless) != unless:
                del self._passed_on[key]

    async def _access(self, task: TaskRecord) -> pb.Access | None:
        """What the Task's actor may reach now."""
        key = task_key(task.resource)
        actor = await if_found(self._control.GetActor(pb.Ref(atespace=key.atespace, name=key.name)))
        return actor.spec.access if actor and actor.labels.get(UID_LABEL) == task.intent.uid else None

    async def _current(self, atespace: str, task: Ancestor) -> TaskRecord:
        record = await self._records.get(ax.Task, atespace, task.name)
        if not record or as_ancestor(record) != task or record.resource.status.phase == status.TERMINATING:
            raise InvalidArgument(f'task "{task.name}" is being deleted')
        return record

    async def _read(self, atespace: str, names: Collection[str]) -> list[TaskRecord]:
        keys = [Key.of(ax.Task, atespace, name) for name in names]
        return [record async for record in self._records.existing(ax.Task, keys)]

    def _lock(self, task: TaskRecord) -> asyncio.Lock:
        return self._locks.setdefault([as_ancestor(task), *ancestors(task)][-1], asyncio.Lock())


def _inherited_state(parent: TaskRecord) -> int:
    """Changes whenever something does that children follow, which most events of a parent do not."""
    intent, progress = parent.intent, parent.progress
    held, stopped = inheritance.is_held(parent), inheritance.why_stopped(parent)
    counters = intent.uid, intent.generation, progress.synced, progress.actor_id
    return hash((counters, held, stopped, timers.time_limit(parent)))


def _atespace(task: TaskRecord) -> str:
    return task.resource.metadata.atespace


def _direct(parent: TaskRecord) -> list[str]:
    return [
        name for name, above in parent.intent.descendants.items() if above == parent.resource.metadata.name
    ]


def _require_child(record: TaskRecord | None, parent: TaskRecord, name: str) -> TaskRecord:
    if record and is_child(record, parent):
        return record
    raise NotFound(f'task "{parent.resource.metadata.name}" has no child "{name[:80]}"')


def _require_same(existing: TaskRecord, parent: TaskRecord, sent: ax.Task) -> TaskRecord:
    link, name = existing.intent.parentage, sent.metadata.name
    if not (link and is_child(existing, parent)):
        raise AlreadyExists(f'the name "{name}" is taken by a Task that is not this one\'s child')
    if existing.resource.status.phase == status.TERMINATING:
        raise AlreadyExists(f'child "{name}" is being deleted: ask again once it is gone')
    if link.asked != edits.fingerprint(sent.spec):
        raise AlreadyExists(f'child "{name}" exists with another spec: delete it, or choose another name')
    return existing


def _set_descendants(listed: dict[str, str], record: TaskRecord) -> TaskRecord:
    if record.resource.status.phase == status.TERMINATING:
        raise InvalidArgument(f'task "{record.resource.metadata.name}" is being deleted')
    record.intent.descendants = listed
    return record


def _new(new: TaskRecord, old: TaskRecord | None) -> TaskRecord:
    if old:
        raise AlreadyExists(f'task "{new.resource.metadata.name}" already exists')
    return new
