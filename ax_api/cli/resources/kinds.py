"""The kinds of resource, and the calls that read and write each."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import click

from ax_api.cli.resources.labels import Selector
from ax_api.cli.session import SLOW, Item, Session
from ax_api.cli.text import did_you_mean
from ax_api.proto import ax_pb2 as ax
from substrate.errors import InvalidArgument, NotFound, PermissionDenied
from substrate.model.names import check_atespace
from substrate.proto import control_pb2 as pb

ALL_ATESPACES = "*"
PAGE_SIZE = 500

Ref = tuple[str, str]  # Atespace and name.


def pages(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    return (items[start : start + PAGE_SIZE] for start in range(0, len(items), PAGE_SIZE))


@dataclass(frozen=True)
class Kind(ABC):
    suffix = ""

    title: str
    has_labels: bool = True

    @property
    def name(self) -> str:
        return self.title.lower()

    def ref(self, name: str) -> str:
        return f"{self.name}{self.suffix}/{name}"

    def metadata(self, resource: Any) -> Any:
        """The message that holds the resource's `name`, `atespace` and `labels`."""
        return resource

    def labels(self, resource: Any) -> Mapping[str, str]:
        return self.metadata(resource).labels if self.has_labels else {}

    def find(self, session: Session, atespace: str, name: str) -> Any | None:
        try:
            return self.get(session, atespace, name)
        except NotFound:
            return None

    def get_all(self, session: Session, atespace: str, name: str) -> list[Any]:
        return [self.get(session, atespace, name)]

    def find_all(self, session: Session, refs: Sequence[Ref]) -> dict[Ref, Any]:
        """Those of these resources that exist."""
        found = session.map(lambda ref: self.find(session, *ref), refs)
        return {ref: resource for ref, resource in zip(refs, found, strict=True) if resource}

    def select(self, session: Session, atespace: str, selector: Selector) -> list[Any]:
        """The resources that match, sorted by atespace and name."""
        if selector.requirements and not self.has_labels:
            raise click.UsageError(f"{self.name}s have no labels")
        found = {}  # Pages shift while others write, so one resource can come twice.
        for resource in self._list(session, atespace, selector.equalities):
            if selector.matches(self.labels(resource)):
                metadata = self.metadata(resource)
                found[getattr(metadata, "atespace", ""), metadata.name] = resource
        return [found[key] for key in sorted(found)]

    def names(self, session: Session, *selectors: str) -> list[str]:
        """The names in the session's atespace that match."""
        found = self.select(session, session.atespace, Selector.parse(*selectors))
        return [self.metadata(one).name for one in found]

    @abstractmethod
    def delete(self, session: Session, atespace: str, name: str) -> None: ...

    @abstractmethod
    def get(self, session: Session, atespace: str, name: str) -> Any: ...

    @abstractmethod
    def _list(self, session: Session, atespace: str, labels: dict[str, str]) -> Iterator[Any]: ...


class AxKind(Kind):
    suffix = ".ax.io"

    def metadata(self, resource: Any) -> Any:
        return resource.metadata

    def update(self, session: Session, resources: Sequence[Any]) -> None:
        for resource in resources:
            self._call(session, f"Update{self.title}", **{self.name: resource})

    def delete(self, session: Session, atespace: str, name: str) -> None:
        self._call(session, f"Delete{self.title}", atespace=atespace, name=name)

    def get(self, session: Session, atespace: str, name: str) -> Any:
        return self._call(session, f"Get{self.title}", atespace=atespace, name=name)

    def _list(self, session: Session, atespace: str, labels: dict[str, str]) -> Iterator[Any]:
        reply = self._call(session, f"List{self.title}s", atespace=atespace, labels=labels)
        yield from getattr(reply, f"{self.name}s")

    def _call(self, session: Session, method: str, **fields: Any) -> Any:
        return getattr(session.ax, method)(getattr(ax, f"{method}Request")(**fields))


class _Tasks(AxKind):
    def update(self, session: Session, resources: Sequence[Any]) -> None:
        session.extensions.UpdateTasks(ax.UpdateTasksRequest(tasks=resources, apply=True))

    def find_all(self, session: Session, refs: Sequence[Ref]) -> dict[Ref, Any]:
        found = {}
        for atespace, group in itertools.groupby(sorted(refs), key=lambda ref: ref[0]):
            for names in pages([name for _, name in group]):
                for task in self._list(session, atespace, {}, names):
                    found[atespace, task.metadata.name] = task
        return found

    def _list(
        self, session: Session, atespace: str, labels: dict[str, str], names: Sequence[str] = ()
    ) -> Iterator[Any]:
        offset, limit = 0, PAGE_SIZE
        while True:
            try:
                page = self._call(
                    session,
                    "ListTasks",
                    atespace=atespace,
                    labels=labels,
                    names=names,
                    limit=limit,
                    offset=offset,
                )
            except InvalidArgument:
                if limit == 1:
                    raise
                limit //= 2  # These Tasks are too large for so many to fit in a message.
                continue
            yield from page.tasks
            offset += limit
            if len(page.tasks) < limit or 0 < len(names) <= offset:
                return


class _ControlKind(Kind):
    def delete(self, session: Session, atespace: str, name: str) -> None:
        getattr(session.control, f"Delete{self._message}")(pb.Ref(atespace=atespace, name=name), timeout=SLOW)

    def get(self, session: Session, atespace: str, name: str) -> Any:
        return getattr(session.control, f"Get{self._message}")(pb.Ref(atespace=atespace, name=name))

    def _list(self, session: Session, atespace: str, labels: dict[str, str]) -> Iterator[Any]:
        request = pb.ListRequest(atespace=atespace, labels=labels, page_size=PAGE_SIZE)
        while True:
            page = getattr(session.control, f"List{self._message}s")(request)
            yield from getattr(page, f"{self._message.lower()}s")
            request.page_token = getattr(page, "next_page_token", "")
            if not request.page_token:
                return

    @property
    def _message(self) -> str:
        return self.title.replace("ActorTemplate", "Template")


class _Images(_ControlKind):
    def labels(self, resource: Any) -> Mapping[str, str]:
        return dict(resource.config.labels)


class _Quotas(Kind):
    """An atespace has one quota, which has the atespace's name."""

    def metadata(self, resource: Any) -> Any:
        return pb.Ref(atespace=resource.atespace, name=resource.atespace)

    def names(self, session: Session, *selectors: str) -> list[str]:
        return [name for name in super().names(session, *selectors) if name == session.atespace]

    def delete(self, session: Session, atespace: str, name: str) -> None:
        removed = {field.name: -1 for field, _ in self.get(session, atespace, name).limits.ListFields()}
        session.control.SetQuota(pb.Quota(atespace=name, limits=pb.QuotaAmounts(**removed)))

    def get(self, session: Session, atespace: str, name: str) -> Any:
        for quota in self._of(session, check_atespace(name)):
            return quota
        raise NotFound(f'atespace "{name}" has no quota')

    def _list(self, session: Session, atespace: str, labels: dict[str, str]) -> Iterator[Any]:
        """Without -a, all that the token may see."""
        with suppress(PermissionDenied):
            return self._of(session, atespace if "atespace" in session.flags else ALL_ATESPACES)
        return self._of(session, atespace)

    def _of(self, session: Session, atespace: str) -> Iterator[Any]:
        return iter(session.control.ListQuotas(pb.ListRequest(atespace=atespace), timeout=SLOW).quotas)


class _Workers(Kind):
    def delete(self, session: Session, atespace: str, name: str) -> None:
        raise click.UsageError("workers cannot be deleted; `ax drain` empties one")

    def get(self, session: Session, atespace: str, name: str) -> Any:
        for worker in self._list(session, atespace, {}):
            if worker.name == name:
                return worker
        raise NotFound(f'worker "{name}" not found')

    def _list(self, session: Session, atespace: str, labels: dict[str, str]) -> Iterator[Any]:
        yield from session.control.ListWorkers(pb.Empty()).workers


class _Approvals(Kind):
    """Requests that await a decision. They go by their Task's name, so one name can have several."""

    def delete(self, session: Session, atespace: str, name: str) -> None:
        raise click.UsageError("approvals cannot be deleted; `ax deny` ends one")

    def get(self, session: Session, atespace: str, name: str) -> Any:
        return self.get_all(session, atespace, name)[0]

    def get_all(self, session: Session, atespace: str, name: str) -> list[Any]:
        if found := session.team.ListApprovals(
            ax.ListApprovalsRequest(atespace=atespace, name=name)
        ).approvals:
            return list(found)
        raise NotFound(f'task "{name}" is not waiting for approval')

    def select(self, session: Session, atespace: str, selector: Selector) -> list[Any]:
        if selector.requirements:
            raise click.UsageError("approvals have no labels")
        return list(self._list(session, atespace, {}))

    def _list(self, session: Session, atespace: str, labels: dict[str, str]) -> Iterator[Any]:
        yield from session.team.ListApprovals(ax.ListApprovalsRequest(atespace=atespace)).approvals


TASK = _Tasks("Task")
WORKSPACE = AxKind("Workspace")
GATEWAY = AxKind("Gateway")
MODEL = AxKind("Model")
SECRET = _ControlKind("Secret", has_labels=False)
ACTOR = _ControlKind("Actor")
TEMPLATE = _ControlKind("ActorTemplate")
IMAGE = _Images("Image")
QUOTA = _Quotas("Quota", has_labels=False)
WORKER = _Workers("Worker", has_labels=False)
APPROVAL = _Approvals("Approval", has_labels=False)
KINDS = (TASK, APPROVAL, WORKSPACE, GATEWAY, MODEL, SECRET, ACTOR, TEMPLATE, IMAGE, QUOTA, WORKER)

_BY_NAME = {kind.name: kind for kind in KINDS} | {"template": TEMPLATE}


def find_kind(word: str) -> Kind | None:
    """The kind that a word names: singular or plural, in any case, with or without `.ax.io`."""
    return _BY_NAME.get(word.lower().removesuffix(AxKind.suffix).removesuffix("s"))


def kind_named(word: str) -> Kind:
    if kind := find_kind(word):
        return kind
    plurals = [f"{kind.name}s" for kind in KINDS]
    advice = did_you_mean(word, plurals) or f"; the kinds are {', '.join(plurals)}"
    raise click.UsageError(f"unknown kind {word[:80]!r}{advice}")
