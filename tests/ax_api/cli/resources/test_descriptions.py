import re

import pytest

from ax_api.cli.resources import kinds
from ax_api.cli.resources.descriptions import description
from ax_api.cli.resources.tables import resource_table
from ax_api.proto import ax_pb2 as ax
from substrate.proto import control_pb2 as pb

HOSTILE = "a\x1b[2J\r\nName: forged\x9b\u202e"
MESSAGES = [
    *(ax.Task, ax.Approval, ax.Workspace, ax.Gateway, ax.Model),
    *(pb.SecretInfo, pb.Actor, pb.Template, pb.Image, pb.Quota, pb.Worker),
]


def poison(message):
    """Put control codes in every string, at any depth."""
    for field in message.DESCRIPTOR.fields:
        value, inner = getattr(message, field.name), field.message_type
        if inner and inner.name == "Struct":
            value[HOSTILE] = HOSTILE
        elif inner and inner.GetOptions().map_entry:
            if field.name == "labels":
                value[HOSTILE] = HOSTILE
        elif inner:
            poison(value.add() if field.is_repeated else value)
        elif field.type == field.TYPE_STRING and field.is_repeated:
            value.append(HOSTILE)
        elif field.type == field.TYPE_STRING:
            setattr(message, field.name, HOSTILE)
    return message


@pytest.mark.parametrize(("kind", "message"), list(zip(kinds.KINDS, MESSAGES, strict=True)))
def test_no_text_reaches_the_terminal_as_control_codes(kind, message):
    resource = poison(message())
    for lines in (description(kind, resource, [poison(pb.Event())]), resource_table(kind, [resource], True)):
        assert r"a\x1b[2J\r\nName" in "".join(lines)
        assert all(line.isprintable() for line in lines)


def test_tables_have_the_columns_of_ax():
    task = ax.Task(metadata={"name": "hello", "atespace": "default"})
    assert resource_table(kinds.TASK, [task]) == [
        "NAME    ATESPACE   PHASE     ACTOR    WORKER-IP   AGE"
        "         REASON   EXIT-CODE   ATTEMPTS   TOKENS",
        "hello   default    Pending   <none>   <none>      <unknown>   <none>   <none>      0          0",
    ]
    hosts = [{"host": "a.example", "port": 443}, {"host": "*"}]
    spec = {"listeners": [{"port": 80, "protocol": "HTTP"}], "egress": {"allowlist": {"hosts": hosts}}}
    assert [
        line.split()
        for line in resource_table(kinds.GATEWAY, [ax.Gateway(metadata=task.metadata, spec=spec)])
    ] == [
        ["NAME", "ATESPACE", "LISTENERS", "EGRESS-HOSTS"],
        ["hello", "default", "80/HTTP", "a.example,*"],
    ]


@pytest.mark.parametrize("kind", [kinds.TASK, kinds.ACTOR])
def test_refusals_come_with_the_rule_that_would_allow_them(kind):
    refusals = [{"destination": "a.example:443", "count": 3, "reason": "not allowed", "rule": "a.example"}]
    resource = (
        ax.Task(status={"refusals": refusals})
        if kind is kinds.TASK
        else pb.Actor(usage={"refusals": refusals})
    )
    assert re.search(r"a.example:443 +3 +not allowed +a.example", "\n".join(description(kind, resource)))


def test_an_actor_and_its_task_show_its_tier_and_what_it_uses():
    actor = pb.Actor(
        worker="w", tier="frozen", cpu=0.25, resident_memory=3 << 20, unsaved=True, spec={"priority": -2}
    )
    task = ax.Task(spec={"priority": -2})
    for lines in (description(kinds.ACTOR, actor), description(kinds.TASK, task, actor=actor)):
        wanted = (
            r"Tier: +frozen\nCPU: +0.25 cores.*\nMemory: +3.0 MiB\nUnsaved Work: +yes\n(?s:.*)Priority: +-2"
        )
        assert re.search(wanted, "\n".join(lines))
