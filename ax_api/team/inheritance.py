"""What a child Task may have of its parent's, and how it follows its parent. No I/O.

Egress, Models and budgets can change while both run, so the child's actor is given the parent's as outer
bounds. The rest is checked when the child is made, and again whenever it or its parent changes.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence

from ax_api.controller.translation import confine, image_reference
from ax_api.proto import ax_pb2 as ax
from ax_api.resources import edits, status, timers
from ax_api.resources.records import Ancestor, Parentage, TaskRecord
from ax_api.resources.validation import Problem
from substrate.errors import PermissionDenied
from substrate.model.access import MAX_OUTER, rule_sets
from substrate.model.approval_rules import includes
from substrate.model.egress_rules import parse_rule, parse_rules
from substrate.model.names import check_labels
from substrate.model.specs import DEFAULT_MEMORY_LIMIT
from substrate.model.units import format_size, parse_cpu, parse_size
from substrate.proto import control_pb2 as pb

PARENT_LABEL = "ax.io/parent"
MAX_DEPTH = MAX_OUTER
MAX_LABEL_SETS = (
    1000  # In one tree. A sandbox chooses them, and each has token totals that are kept for good.
)


def as_ancestor(record: TaskRecord) -> Ancestor:
    return Ancestor(record.resource.metadata.name, record.intent.uid)


def ancestors(record: TaskRecord) -> list[Ancestor]:
    return record.intent.parentage.ancestors if record.intent.parentage else []


def is_child(record: TaskRecord, parent: TaskRecord) -> bool:
    return ancestors(record)[:1] == [as_ancestor(parent)]


def new_child(sent: ax.Task, parent: TaskRecord, access: pb.Access, egress: Sequence[str]) -> TaskRecord:
    """The record of a child. `access` is the parent's, and `egress` is what the child's Gateway allows."""
    theirs, task = parent.resource, copy.deepcopy(sent)
    _fill_in(task.spec, theirs.spec)
    for problem in (
        *_excess_at_boot(task.spec, theirs.spec),
        *_excess(task.spec, theirs.spec, access, egress),
    ):
        raise PermissionDenied(f'a child cannot have more than task "{theirs.metadata.name}": {problem}')
    if len(ancestors(parent)) >= MAX_DEPTH:
        raise PermissionDenied(f"a Task has at most {MAX_DEPTH} ancestors")
    labels = {key: value for key, value in task.metadata.labels.items() if not key.startswith("ax.io/")}
    labels = check_labels(labels | {PARENT_LABEL: theirs.metadata.name})
    task.metadata.CopyFrom(
        ax.ObjectMeta(name=sent.metadata.name, atespace=theirs.metadata.atespace, labels=labels)
    )
    child = edits.replace_task(None, task)
    child.resource.status.parent = theirs.metadata.name
    child.intent.parentage = Parentage(
        [as_ancestor(parent), *ancestors(parent)], edits.fingerprint(sent.spec)
    )
    return follow(child, parent, access)


def label_set(child: TaskRecord, access: pb.Access) -> str:
    """A digest of the labels that a new child's tokens would count under. Empty if they are its parent's."""
    own = {key: value for key, value in child.resource.metadata.labels.items() if key != PARENT_LABEL}
    if own.keys() <= set(access.usage_labels):
        return ""
    inherited = {key: value for key, value in access.usage_labels.items() if key != PARENT_LABEL}
    return edits.fingerprint(pb.Access(usage_labels=own | inherited))[:16]


def add_label_set(root: TaskRecord, digest: str) -> TaskRecord:
    """List a set of labels in a tree's root, if that has room."""
    known = root.intent.label_sets
    if digest not in known and len(known) < MAX_LABEL_SETS:
        known.append(digest)
    return root


def pass_on(descendant: TaskRecord, ancestor: TaskRecord, access: pb.Access | None) -> TaskRecord:
    """Bring a Task in line with an ancestor. Those between them may have finished, and pass no loss on."""
    if is_child(descendant, ancestor):
        return follow(descendant, ancestor, access)
    is_below = as_ancestor(ancestor) in ancestors(descendant)
    return keep_within(descendant, [ancestor]) if is_below else descendant


def follow(child: TaskRecord, parent: TaskRecord, access: pb.Access | None) -> TaskRecord:
    """Bring a child in line with its parent. `access` is that of the parent's actor, if it is known."""
    link = child.intent.parentage
    assert link
    if child.resource.status.phase == status.TERMINATING:
        return child
    if parent.resource.status.phase == status.TERMINATING:
        return edits.terminate(child)
    limit = timers.time_limit(parent)
    child.intent.not_after = 0 if limit == timers.NEVER else limit
    _pass_on_stop(child, parent)
    keep_within(child, [parent])
    if access is None and link.bounds and parent.resource.status.phase in status.FINISHED:
        access = _last_access(parent, pb.Access.FromString(link.bounds))
    if access is not None:
        before, link.bounds = link.bounds, _bounds(parent, access).SerializeToString(deterministic=True)
        if before != link.bounds:
            edits.touch(child)
    _pass_on_suspend(child, is_held(parent))
    return child


def keep_within(child: TaskRecord, line: Sequence[TaskRecord]) -> TaskRecord:
    """Take from a child what these ancestors lack, or end it if that would need a restart."""
    spec = child.resource.spec
    before = spec.priority, spec.debug, spec.record
    for ancestor in line:
        theirs, name = ancestor.resource.spec, ancestor.resource.metadata.name
        for problem in _excess_at_boot(spec, theirs):
            edits.time_out(child, f'it has more than task "{name}": {problem}', "ExceedsParent")
        spec.priority = min(spec.priority, theirs.priority)
        spec.debug, spec.record = spec.debug and theirs.debug, spec.record or theirs.record
    return child if before == (spec.priority, spec.debug, spec.record) else edits.touch(child)


def is_held(record: TaskRecord) -> bool:
    """Whether its children are to be suspended. One that has finished only passes on its parent's state."""
    link, is_finished = record.intent.parentage, record.resource.status.phase in status.FINISHED
    return record.resource.spec.suspend or bool(is_finished and link and link.is_parent_suspended)


def why_stopped(record: TaskRecord) -> str:
    """Why its children are to end, if they are."""
    link, is_finished = record.intent.parentage, record.resource.status.phase in status.FINISHED
    return record.progress.expired or (link.why_parent_stopped if link and is_finished else "")


def _pass_on_stop(child: TaskRecord, parent: TaskRecord) -> None:
    link, why = child.intent.parentage, why_stopped(parent)
    assert link
    if why and not link.why_parent_stopped:
        reason = parent.intent.timed_out and parent.intent.timed_out_reason
        edits.time_out(child, f'its parent "{parent.resource.metadata.name}" was stopped: {why}', reason)
    link.why_parent_stopped = why


def _pass_on_suspend(child: TaskRecord, suspended: bool) -> None:
    """Act only on a change, so that a person can still suspend or resume one child by itself."""
    link, task = child.intent.parentage, child.resource
    assert link
    if suspended == link.is_parent_suspended:
        return
    is_finished = task.status.phase in status.FINISHED
    if suspended and not (task.spec.suspend or is_finished):
        link.resumes_with_parent = True
        edits.suspend(child)
    elif not suspended and link.resumes_with_parent:
        link.resumes_with_parent = task.spec.suspend = False
        if not is_finished:  # A resume would be consent to carry on after a loss of state.
            edits.resume(child, from_files=False)
    link.is_parent_suspended = suspended


def _bounds(parent: TaskRecord, access: pb.Access) -> pb.Access:
    bounds = pb.Access(models=access.models, usage_labels=access.usage_labels)
    for each in rule_sets(access):
        rules = pb.EgressRules(egress=each.egress, needs_approval=each.needs_approval)
        if rules not in bounds.outer_rules:
            bounds.outer_rules.append(rules)
    owner = f'task "{parent.resource.metadata.name}"'
    bounds.shared_budgets.add(account=access.token_account, max_tokens=access.max_tokens, owner=owner)
    bounds.shared_budgets.extend(access.shared_budgets)
    return bounds


def _last_access(parent: TaskRecord, bounds: pb.Access) -> pb.Access:
    """For a parent whose actor is gone: what a child's bounds say that it had, within its ancestors' now."""
    own, budget = bounds.outer_rules[0], bounds.shared_budgets[0]
    access = pb.Access(egress=own.egress, needs_approval=own.needs_approval, models=bounds.models)
    access.token_account, access.max_tokens = budget.account, budget.max_tokens
    access.usage_labels.update(bounds.usage_labels)
    confine(access, parent.resource.spec, parent.intent.parentage)
    return access


def _fill_in(spec: ax.TaskSpec, theirs: ax.TaskSpec) -> None:
    """Give the child its parent's where the usual default could be more."""
    limits, requests = spec.resources.limits, spec.resources.requests
    spec.image, spec.priority = spec.image or theirs.image, spec.priority or min(theirs.priority, 0)
    for amount in ("cpu", "memory"):
        if not getattr(limits, amount) and (limit := getattr(theirs.resources.limits, amount)):
            setattr(limits, amount, limit)
    if not requests.cpu and _cpu_share(spec) > _cpu_share(theirs):
        requests.cpu = theirs.resources.requests.cpu or theirs.resources.limits.cpu or "1"


def _excess_at_boot(spec: ax.TaskSpec, theirs: ax.TaskSpec) -> Iterator[Problem]:
    if image_reference(spec) != image_reference(theirs):
        yield Problem(("spec", "image"), f"it must be the parent's, {theirs.image or 'the default image'}")
    # Of two variables with one name, the parent gets only the last.
    secrets = [each.value_from for each in {each.name: each for each in theirs.env}.values()]
    for index, variable in enumerate(spec.env):
        if variable.HasField("value_from") and variable.value_from not in secrets:
            secret = variable.value_from.secret_key_ref
            yield Problem(
                ("spec", "env", index), f'it has no key "{secret.key[:80]}" of Secret "{secret.name}"'
            )
    goals = {binding.name: binding.goal for binding in theirs.workspaces}
    for index, binding in enumerate(spec.workspaces):
        if binding.name not in goals:
            yield Problem(("spec", "workspaces", index), f'it does not bind Workspace "{binding.name}"')
        elif binding.goal not in ("", goals[binding.name]):
            yield Problem(("spec", "workspaces", index, "goal"), "it must be the parent's, or left out")
    if max(_memory(spec), parse_size(spec.resources.requests.memory or 0)) > _memory(theirs):
        yield Problem(("spec", "resources"), f"its memory limit is {format_size(_memory(theirs))}")
    own, limit = (parse_cpu(each.resources.limits.cpu or 0) for each in (spec, theirs))
    if limit and not 0 < own <= limit:
        yield Problem(("spec", "resources", "limits", "cpu"), f"its limit is {limit:g}")
    if _cpu_share(spec) > _cpu_share(theirs):
        yield Problem(("spec", "resources", "requests", "cpu"), f"its share is {_cpu_share(theirs):g}")


def _excess(
    spec: ax.TaskSpec, theirs: ax.TaskSpec, access: pb.Access, egress: Sequence[str]
) -> Iterator[Problem]:
    allowed = parse_rules(access.egress)
    for text in egress:
        rule = parse_rule(text)
        if not any(each.port in (0, rule.port) and includes(each, rule) for each in allowed):
            yield Problem(("spec", "gateway"), f"it may not reach {text}")
    for index, model in enumerate(spec.models):
        if all(route.name != model for route in access.models):
            yield Problem(("spec", "models", index), f'it may not call Model "{model}"')
    if spec.priority > theirs.priority:
        yield Problem(("spec", "priority"), f"its priority is {theirs.priority}")
    if spec.debug and not theirs.debug:
        yield Problem(("spec", "debug"), "it is not a debug Task")
    if spec.children.max > theirs.children.max:
        yield Problem(("spec", "children", "max"), f"it may have {theirs.children.max} descendants")
    if 0 < theirs.budget.max_tokens < spec.budget.max_tokens:
        yield Problem(("spec", "budget", "maxTokens"), f"its budget is {theirs.budget.max_tokens} tokens")


def _memory(spec: ax.TaskSpec) -> int:
    limit, request = (
        parse_size(each.memory or 0) for each in (spec.resources.limits, spec.resources.requests)
    )
    return limit or max(DEFAULT_MEMORY_LIMIT, request)


def _cpu_share(spec: ax.TaskSpec) -> float:
    """Its weight when actors compete for CPU."""
    return parse_cpu(spec.resources.requests.cpu or 0) or parse_cpu(spec.resources.limits.cpu or 0) or 1
