"""Decides which outbound connections wait for a person's approval. No I/O.

A rule that needs approval covers its host on every port, under its other names, and by its addresses. Only a
more specific rule that needs none takes a destination out of it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from ipaddress import IPv4Address

from substrate.model.egress_rules import Address, Rule, as_address, require_match, unwrapped


def rules_in_force(allowed: Sequence[Rule], held: Sequence[Rule], host: str, port: int) -> list[Rule]:
    """Those of `held` that no plain rule for this destination overrides. Raises Refused if none allows it."""
    plain = [rule for rule in require_match(allowed, host, port) if rule not in held]
    return [rule for rule in held if not any(_overrides(each, rule, port) for each in plain)]


def names_in(rules: Sequence[Rule]) -> set[str]:
    return {rule.hosts for rule in rules if isinstance(rule.hosts, str) and is_exact(rule)}


def hosts_to_approve(
    allowed: Sequence[Rule],
    held: Sequence[Rule],
    host: str,
    port: int,
    addresses: Collection[Address],
    resolved: Mapping[str, Collection[Address]],
) -> Iterator[str]:
    """The hosts that need approval before `host` is dialled at one of `addresses`.

    `resolved` has the addresses of the names in `held`.
    """
    literal = as_address(host)
    reached = {_canonical(each) for each in (*addresses, *filter(None, [literal]))}
    in_force = rules_in_force(allowed, held, host, port)
    if host in names_in(in_force):  # Its own approval settles it, whichever names share its address.
        yield host
        return
    aliases = [name for name in names_in(in_force) if reached & set(map(_canonical, resolved.get(name, ())))]
    if aliases:
        yield min(aliases)
        return
    # A name has more addresses than one look-up shows, and the names below a wildcard cannot be listed.
    only_by_wildcard = all(rule.hosts == "*" for rule in require_match(allowed, host, port))
    for rule in in_force:
        if rule.matches(host) or any(map(rule.covers, reached)):
            if not isinstance(rule.hosts, str) and is_exact(rule):
                yield str(rule.hosts[0])
            else:
                yield str(unwrapped(literal)) if literal else host
        elif literal and isinstance(rule.hosts, str) and (only_by_wildcard or not is_exact(rule)):
            yield str(unwrapped(literal))


def is_exact(rule: Rule) -> bool:
    return "*" not in rule.hosts if isinstance(rule.hosts, str) else rule.hosts.num_addresses == 1


def includes(outer: Rule, inner: Rule) -> bool:
    """Whether every host that `inner` matches, `outer` matches too."""
    if isinstance(inner.hosts, str):
        return outer.matches(inner.hosts)
    return outer.hosts == "*" or (outer.covers(inner.hosts[0]) and outer.covers(inner.hosts[-1]))


def _overrides(plain: Rule, held: Rule, port: int) -> bool:
    if plain.hosts == held.hosts or (is_exact(plain) and is_exact(held)):
        return plain.port == port and held.port not in (0, port)
    return is_exact(plain) or includes(held, plain)


def _canonical(address: Address) -> Address:
    return IPv4Address("127.0.0.1") if unwrapped(address).is_loopback else unwrapped(address)
