from unittest.mock import Mock

import pytest
from redis.asyncio import Redis

from ax_api.controller import translation
from ax_api.proto import ax_pb2 as ax
from ax_api.resources import edits, status
from ax_api.resources.records import Records
from ax_api.team import inheritance
from ax_api.team.tree import Tree
from substrate.errors import PermissionDenied
from substrate.proto import control_pb2 as pb


def secret(name, key):
    return {"name": "S", "value_from": {"secret_key_ref": {"name": name, "key": key}}}


PARENT = {
    "image": "example.test/agent:1",
    "env": [secret("s", "k")],
    "workspaces": [{"name": "w", "goal": "build"}],
    "resources": {"limits": {"cpu": "2", "memory": "1Gi"}, "requests": {"cpu": "500m"}},
    "priority": -5,
    "children": {"max": 4},
    "budget": {"max_tokens": 100},
    "record": True,
}
ACCESS = pb.Access(
    egress=["*.a.test:443", "10.0.0.0/8"], models=[{"name": "m"}], max_tokens=100, token_account="account"
)


@pytest.fixture
def parent():
    return edits.replace_task(None, ax.Task(metadata={"name": "p"}, spec=PARENT))


def child_of(parent, egress=(), access=ACCESS, **spec):
    sent = ax.Task(metadata={"name": "c", "labels": {"a": "b", "ax.io/forked-from": "x"}}, spec=spec)
    return inheritance.new_child(sent, parent, access, egress)


@pytest.mark.parametrize(
    ("more", "field"),
    [
        ({"image": "example.test/agent:2"}, "image"),
        ({"image": "/var/lib/image.tar"}, "image"),
        ({"env": [secret("s", "other")]}, "env"),
        ({"env": [secret("other", "k")]}, "env"),
        ({"workspaces": [{"name": "other"}]}, "workspaces"),
        ({"workspaces": [{"name": "w", "goal": "other"}]}, "goal"),
        ({"resources": {"limits": {"memory": "2Gi"}}}, "memory"),
        ({"resources": {"limits": {"memory": "0"}}}, "memory"),
        ({"resources": {"requests": {"memory": "2Gi"}}}, "memory"),
        ({"resources": {"limits": {"cpu": "3"}}}, "limits.cpu"),
        ({"resources": {"limits": {"cpu": "0"}}}, "limits.cpu"),
        ({"resources": {"requests": {"cpu": "1"}}}, "requests.cpu"),
        ({"models": ["m", "other"]}, "models"),
        ({"priority": -4}, "priority"),
        ({"debug": True}, "debug"),
        ({"children": {"max": 5}}, "children"),
        ({"budget": {"max_tokens": 101}}, "budget"),
        *(
            ({"egress": [rule]}, "gateway")
            for rule in ("*", "a.test:443", "x.a.test", "10.0.0.0/7", "*.test:443")
        ),
    ],
)
def test_a_child_cannot_have_more(parent, more, field):
    with pytest.raises(PermissionDenied, match=field):
        child_of(parent, **more)


def test_a_child_can_have_the_same_or_less(parent):
    assert child_of(parent, **PARENT).resource.spec == parent.resource.spec
    child_of(parent, ["x.a.test:443", "*.y.a.test:443", "10.1.0.0/16:22"], priority=-9, models=["m"])


def test_what_a_child_leaves_out_is_no_more_than_its_parent_has(parent):
    task = child_of(parent).resource
    assert (task.spec.image, task.spec.priority, task.spec.record) == (PARENT["image"], -5, True)
    assert task.spec.resources == parent.resource.spec.resources
    assert (dict(task.metadata.labels), task.status.parent) == ({"a": "b", "ax.io/parent": "p"}, "p")


def test_a_grandchild_is_bound_by_every_ancestor(parent):
    middle = child_of(parent, children={"max": 1})
    access = pb.Access(egress=["x.a.test:443"], models=[{"name": "other"}], token_account="middle")
    translation.confine(access, middle.resource.spec, middle.intent.parentage)
    last, granted = child_of(middle, access=access), pb.Access()
    translation.confine(granted, last.resource.spec, last.intent.parentage)
    assert [list(each.egress) for each in granted.outer_rules] == [["x.a.test:443"], list(ACCESS.egress)]
    assert [(each.account, each.max_tokens) for each in granted.shared_budgets] == [
        ("middle", 0),
        ("account", 100),
    ]
    assert [route.name for route in granted.models] == ["m"]


def test_a_child_loses_what_its_parent_loses(parent):
    parent.resource.spec.debug = True
    child, plain = child_of(parent, env=[secret("s", "k")], debug=True), child_of(parent)
    parent.resource.spec.priority, parent.resource.spec.debug = -7, False
    del parent.resource.spec.env[:]
    for each in (child, plain):
        inheritance.follow(each, parent, pb.Access(token_account="account"))
        assert (each.resource.spec.priority, each.resource.spec.debug) == (-7, False)
        assert not pb.Access.FromString(each.intent.parentage.bounds).models
    assert (child.intent.timed_out_reason, plain.intent.timed_out) == ("ExceedsParent", "")


def test_a_resume_wakes_only_those_that_the_parents_suspend_stopped(parent):
    children = child_of(parent), edits.suspend(child_of(parent))
    for change, expected in (
        (edits.suspend, [True, True]),
        (lambda it: edits.resume(it, False), [False, True]),
    ):
        change(parent)
        assert [inheritance.follow(each, parent, None).resource.spec.suspend for each in children] == expected


def test_a_finished_child_passes_a_suspend_and_a_time_out_on(parent):
    middle = child_of(parent, children={"max": 1})
    last = child_of(middle)
    status.set_phase(middle.resource.status, status.COMPLETED, "CommandSucceeded")
    edits.suspend(parent).progress.expired = "its deadline passed"
    inheritance.follow(last, inheritance.follow(middle, parent, None), None)
    assert last.resource.spec.suspend and "its deadline passed" in last.intent.timed_out
    assert not (middle.resource.spec.suspend or middle.intent.timed_out)


def test_a_finished_child_shields_no_descendant_from_a_loss(parent):
    middle = child_of(parent, env=[secret("s", "k")], children={"max": 2})
    granted = pb.Access(egress=["x.a.test:443"], token_account="middle")
    translation.confine(granted, middle.resource.spec, middle.intent.parentage)
    last, plain = child_of(middle, access=granted, env=[secret("s", "k")]), child_of(middle, access=granted)
    status.set_phase(middle.resource.status, status.COMPLETED, "CommandSucceeded")
    before = plain.intent.parentage.bounds
    assert inheritance.pass_on(plain, middle, None).intent.parentage.bounds == before  # Its actor is gone.

    del parent.resource.spec.env[:]
    for each in (middle, last, plain):
        inheritance.pass_on(each, parent, pb.Access(token_account="account", max_tokens=5))
    assert (last.intent.timed_out_reason, plain.intent.timed_out) == ("ExceedsParent", "")
    bounds = pb.Access.FromString(inheritance.pass_on(plain, middle, None).intent.parentage.bounds)
    assert [rules.egress for rules in bounds.outer_rules] == [["x.a.test:443"], []] and not bounds.models
    assert [(each.account, each.max_tokens) for each in bounds.shared_budgets] == [
        ("middle", 0),
        ("account", 5),
    ]


async def test_only_so_many_sets_of_labels_in_a_tree_have_token_totals(parent, redis_url, monkeypatch):
    monkeypatch.setattr(inheritance, "MAX_LABEL_SETS", 2)
    parent.resource.metadata.atespace, parent.resource.spec.children.max = "team", 10

    async def access_of(_, task):
        return pb.Access(usage_labels={"team": "a"})

    async def counted(name, **labels):
        await tree.create(parent, ax.Task(metadata={"name": name, "labels": labels}))
        child = await records.get(ax.Task, "team", name)
        granted = pb.Access(usage_labels=child.resource.metadata.labels)
        translation.confine(granted, child.resource.spec, child.intent.parentage)
        assert granted.usage_labels["team"] == "a"
        return granted.usage_labels.get("part")

    monkeypatch.setattr(Tree, "_access", access_of)
    async with Redis.from_url(redis_url) as redis:
        tree = Tree(records := Records(redis), None, Mock())
        await records.edit(ax.Task, "team", "p", lambda _: parent)
        assert await counted("plain", team="b") is None
        parts = [await counted(f"c{number}", part=part) for number, part in enumerate("1231")]
    assert parts == ["1", "2", None, "1"]


def test_a_rerun_gives_a_child_nothing_that_an_ancestor_has_lost(parent):
    middle = child_of(parent, env=[secret("s", "k")], children={"max": 1})
    last = child_of(middle, env=[secret("s", "k")])
    status.set_phase(last.resource.status, status.COMPLETED, "CommandSucceeded")
    del parent.resource.spec.env[:]
    assert not inheritance.keep_within(last, [middle, parent]).intent.timed_out
    assert (
        'more than task "p"' in inheritance.keep_within(edits.rerun(last), [middle, parent]).intent.timed_out
    )


def test_a_childs_tokens_count_under_its_ancestors_labels(parent):
    child = child_of(parent, access=pb.Access(usage_labels={"team": "a", "batch": "7"}))
    granted = pb.Access(usage_labels={"team": "b", "part": "1"})
    translation.confine(granted, child.resource.spec, child.intent.parentage)
    assert dict(granted.usage_labels) == {"team": "a", "batch": "7", "part": "1"}
