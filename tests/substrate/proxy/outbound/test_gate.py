"""The gate with a made-up DNS, and a dialer that only notes where it would connect."""

import asyncio
from ipaddress import ip_address
from types import SimpleNamespace

import pytest

from substrate.model.egress_rules import Refused
from substrate.proto import control_pb2 as pb
from substrate.proxy.guests import GuestHandlers
from substrate.proxy.outbound.dialer import Dialer
from substrate.proxy.outbound.gate import Gate
from substrate.proxy.outbound.waits import Waits

DNS = {"prod.test": "8.8.8.8", "alias.test": "8.8.8.8", "other.test": "9.9.9.9", "private.test": "10.0.0.1"}


class Rig:
    def __init__(self, refusal=None, **access):
        self.refusal, self.asked, self.looked_up, self.dialled = refusal, [], [], []
        actor = SimpleNamespace(id="a", spec=pb.ActorSpec(access=access).SerializeToString())
        self.connection = SimpleNamespace(
            current_actor=lambda: asyncio.sleep(0, actor), actor=lambda: asyncio.sleep(0, actor), stream=None
        )
        handlers = GuestHandlers()
        handlers.add(self)
        handlers.loaded.set()
        dialer = Dialer(False, lambda *_: asyncio.sleep(0, False), {}, self.resolve, self.connect)
        self.gate = Gate(dialer, handlers, Waits(lambda *_: None))

    async def resolve(self, host):
        self.looked_up.append(host)
        return [ip_address(DNS[host])]

    async def connect(self, address, port):
        self.dialled.append(address)
        return None, None

    async def approve_connection(self, guest, host):
        self.asked.append(host)
        return self.refusal

    def open(self, host, port=443):
        return self.gate.open(self.connection, host, port)


HELD = {"egress": ["*", "prod.test:443", "*.prod.test"], "needs_approval": ["prod.test:443", "*.prod.test"]}


@pytest.mark.parametrize("access", [HELD, {"egress": ["*"], "outer_rules": [HELD]}])
async def test_a_denied_host_is_reached_in_no_way(access):
    rig = Rig("ann denied it", **access)
    for destination in (
        ("prod.test",),
        ("prod.test", 22),
        ("8.8.8.8",),
        ("alias.test",),
        ("secret.prod.test",),
    ):
        with pytest.raises(Refused, match="ann denied it"):
            await rig.open(*destination)
    await rig.open("other.test")
    assert rig.asked == ["prod.test"] * 4 + ["secret.prod.test"]
    assert rig.dialled == ["9.9.9.9"] and "secret.prod.test" not in rig.looked_up


async def test_an_approval_covers_the_hosts_other_names():
    rig = Rig(**HELD)
    assert (await rig.open("alias.test"))[1] == {"prod.test"}
    assert (rig.asked, rig.dialled) == (["prod.test"], ["8.8.8.8"])


async def test_a_narrower_rule_opens_no_private_address_that_an_outer_wildcard_would_not():
    rig = Rig(egress=["private.test", "other.test"], outer_rules=[{"egress": ["*:443"]}])
    for destination in (("private.test",), ("other.test", 22)):
        with pytest.raises(Refused):
            await rig.open(*destination)
    await rig.open("other.test")
    assert rig.dialled == ["9.9.9.9"]
