"""Turns E2B's network settings into egress rules. No I/O."""

from __future__ import annotations

import ipaddress

import msgspec

from substrate.errors import InvalidArgument

EVERYTHING = "0.0.0.0/0"


class Network(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    allow_public_traffic: bool | None = None
    expose_localhost_ports: bool | None = None
    mask_request_host: str | None = None


def egress_rules(network: Network | None, internet: bool | None) -> list[str]:
    """As on E2B, everything is allowed that is not denied, and an allowed entry beats a denied one."""
    network = network or Network()
    denied = [_range(entry) for entry in network.deny_out or ()]
    allowed = [entry.strip() for entry in network.allow_out or ()]
    if any(entry.startswith("!") for entry in allowed):
        raise InvalidArgument("an entry of allowOut cannot start with '!': put it in denyOut")
    if EVERYTHING in allowed:  # As a range, it would also open private addresses, which `*` does not.
        return ["*", *(entry for entry in allowed if entry != EVERYTHING)]
    if internet is False or EVERYTHING in denied:
        return allowed or [f"!{EVERYTHING}"]  # With no rule at all, a template's own would apply.
    return ["*", *allowed, *(f"!{entry}" for entry in denied)]


def _range(entry: str) -> str:
    try:
        return str(ipaddress.ip_network(entry.strip(), strict=False))
    except ValueError:
        raise InvalidArgument(f"denyOut takes only addresses and CIDRs, not {entry[:80]!r}") from None
