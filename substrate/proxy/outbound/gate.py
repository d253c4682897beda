"""Opens an actor's connection once its outer rules allow it, and a person has approved it if need be."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from substrate.model import approval_rules, egress_rules
from substrate.model.access import rule_sets
from substrate.model.egress_rules import Address, Refused, parse_rules
from substrate.proto import control_pb2 as pb
from substrate.proxy.guests import Guest, GuestHandlers
from substrate.proxy.outbound import checks
from substrate.proxy.outbound.connection import OutboundConnection, spec_of
from substrate.proxy.outbound.dialer import Dialer, Outbound
from substrate.proxy.outbound.waits import KeptWait, Waits
from substrate.system.singleflight import SingleFlight

FRESH_SECONDS, LOOK_UP_SECONDS = 10, 5
REMEMBERED_NAMES, REMEMBERED_ADDRESSES = 4096, 64


class Unapproved(Refused):
    def __init__(self, destination: str, host: str) -> None:
        super().__init__(destination, f"{host} needs approval")
        self.host = host


class _Resolved(NamedTuple):
    at: float
    addresses: list[Address]  # Earlier answers too, since a name's addresses rotate.


class Gate:
    def __init__(self, dialer: Dialer, handlers: GuestHandlers, waits: Waits) -> None:
        self._dialer, self._handlers, self._waits = dialer, handlers, waits
        self._resolved: OrderedDict[str, _Resolved] = OrderedDict()  # Of names that need approval.
        self._look_ups: SingleFlight[None] = SingleFlight()

    async def open(self, connection: OutboundConnection, host: str, port: int) -> tuple[Outbound, set[str]]:
        """The connection, and the hosts that were approved for it. Nothing leaves before a decision."""
        approved: set[str] = set()
        while True:
            access = spec_of((await connection.current_actor()).spec).access
            allowed = parse_rules(access.egress)
            if not access.needs_approval and not access.outer_rules:
                return await self._dialer.open(allowed, host, port), approved
            check = partial(self.check, access, host, port, approved)
            try:
                await self._look_up_names(access, host, port)
                check([])  # Before the host's own look-up, which could carry data out.
                outbound = await self._dialer.open(allowed, host, port, check=check)
                if not outbound.address and _only_by_wildcard(access, host, port):
                    outbound.writer.transport.abort()
                    raise Refused(egress_rules.endpoint(host, port), "its address cannot be checked")
                return outbound, approved
            except Unapproved as unapproved:
                await self._ask(connection, unapproved, {"op": "dial", "host": host, "port": port})
                approved.add(unapproved.host)

    def check(
        self, access: pb.Access, host: str, port: int, approved: Collection[str], addresses: Sequence[Address]
    ) -> None:
        """Raise Refused unless every set of rules allows the host at these addresses."""
        for rules in rule_sets(access):
            for address in (None, *addresses):
                checks.recheck(parse_rules(rules.egress), host, port, address)
        for rules in rule_sets(access):
            if held := parse_rules(rules.needs_approval):
                names = approval_rules.names_in(held)
                resolved = {name: self._resolved[name].addresses for name in names if name in self._resolved}
                allowed = parse_rules(rules.egress)
                for needed in approval_rules.hosts_to_approve(allowed, held, host, port, addresses, resolved):
                    if needed not in approved:
                        raise Unapproved(egress_rules.endpoint(host, port), needed)

    async def close(self) -> None:
        await self._look_ups.close()

    async def _ask(
        self, connection: OutboundConnection, unapproved: Unapproved, request: dict[str, object]
    ) -> None:
        actor = await connection.actor()
        guest = Guest(actor, partial(self._waits.wait, actor.id, connection.stream, KeptWait(request)))
        if (refusal := await self._handlers.approve_connection(guest, unapproved.host)) is not None:
            raise Refused(unapproved.destination, refusal)

    async def _look_up_names(self, access: pb.Access, host: str, port: int) -> None:
        """Learn the addresses of the names that need approval, of which `host` may be an alias."""
        names: set[str] = set()
        for rules in rule_sets(access):
            allowed, held = parse_rules(rules.egress), parse_rules(rules.needs_approval)
            names |= approval_rules.names_in(approval_rules.rules_in_force(allowed, held, host, port))
        oldest = time.monotonic() - FRESH_SECONDS
        stale = [name for name in names if name not in self._resolved or self._resolved[name].at < oldest]
        await asyncio.gather(*(self._look_ups.join(name, partial(self._look_up, name)) for name in stale))

    async def _look_up(self, name: str) -> None:
        found: list[Address] = []
        with suppress(OSError):
            async with asyncio.timeout(LOOK_UP_SECONDS):
                found = await self._dialer.addresses(name)
        earlier = self._resolved.pop(name).addresses if name in self._resolved else []
        known = list(dict.fromkeys([*found, *earlier]))[: max(REMEMBERED_ADDRESSES, len(found))]
        self._resolved[name] = _Resolved(time.monotonic(), known)
        if len(self._resolved) > REMEMBERED_NAMES:
            self._resolved.popitem(last=False)


def _only_by_wildcard(access: pb.Access, host: str, port: int) -> bool:
    """Whether some outer rules have just `*` for the host, which covers no name that only a proxy knows."""
    matches = (
        egress_rules.require_match(parse_rules(each.egress), host, port) for each in access.outer_rules
    )
    return any(all(rule.hosts == "*" for rule in matching) for matching in matches)
