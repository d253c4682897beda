"""Parses egress rules, and decides which names and addresses they allow. No I/O."""

from __future__ import annotations

import functools
import ipaddress
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from substrate.errors import InvalidArgument, PermissionDenied

Address = IPv4Address | IPv6Address

HOST_LOOPBACK = "host.ax.internal"

_NAME = re.compile(r"(?=.{1,253}$)([a-z0-9_-]{1,63}\.)*(?!(\d+|0x[0-9a-f]*)$)[a-z0-9_-]{1,63}", re.ASCII)
_NAT64 = IPv6Network("64:ff9b::/96")
# Clouds' metadata services that lie outside the link-local ranges.
_METADATA = frozenset(
    map(
        ipaddress.ip_address,
        ("fd00:ec2::254", "fd00:ec2::23", "fd20:ce::254", "100.100.100.200", "168.63.129.16"),
    )
)


class Refused(PermissionDenied):
    def __init__(self, destination: str, reason: str, rule: str = "") -> None:
        advice = f"; the egress rule {rule} would allow it" if rule else ""
        super().__init__(f"{destination} is refused: {reason}{advice}")
        self.destination, self.reason, self.rule = destination, reason, rule


@dataclass(frozen=True)
class Rule:
    hosts: str | IPv4Network | IPv6Network  # A name, "*.suffix", "*", or a range.
    port: int = 0  # 0 is any.
    excepted: IPv4Network | IPv6Network | None = None  # What `*` does not reach. Such a rule has no hosts.

    def matches(self, host: str) -> bool:
        if self.hosts == "*":
            return True
        if address := as_address(host):
            return self.covers(address)
        if isinstance(self.hosts, str) and self.hosts.startswith("*."):
            return host.endswith(self.hosts[1:])
        return self.hosts == host

    def covers(self, address: Address) -> bool:
        return not isinstance(self.hosts, str) and (address in self.hosts or unwrapped(address) in self.hosts)


@functools.lru_cache(maxsize=4096)
def parse_rule(text: str) -> Rule:
    host, port = text.strip().lower(), None
    if host.startswith("!"):
        with suppress(ValueError):
            return Rule("", excepted=ipaddress.ip_network(host[1:], strict=False))
    if bracketed := re.fullmatch(r"\[(.*)\](?::(.*))?", host):
        host, port = bracketed.groups()
    elif host.count(":") == 1:
        host, port = host.split(":")
    if "://" not in text and (port is None or (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536)):
        with suppress(ValueError):
            return Rule(ipaddress.ip_network(host, strict=False), int(port or 0))
        with suppress(UnicodeError):
            name = host.removesuffix(".").encode("idna").decode()
            if host == "*" or is_name(name.removeprefix("*.")):
                return Rule(name, int(port or 0))
    raise InvalidArgument(
        f"{text[:300]!r} is not an egress rule: write HOST or HOST:PORT, where HOST is a name, "
        "*.example.com, *, an address or a CIDR, and PORT is from 1 to 65535"
    )


def parse_rules(texts: Iterable[str]) -> list[Rule]:
    return [parse_rule(text) for text in texts]


def is_name(host: str) -> bool:
    """Whether it is a DNS name. `0x7f.1` and the like are not: a resolver reads them as addresses."""
    return _NAME.fullmatch(host) is not None


def as_address(host: str) -> Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def unwrapped(address: Address) -> Address:
    """The IPv4 address that an IPv6 one leads to, or else the address itself."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def open_ports(rules: Sequence[Rule], host: str) -> list[int]:
    """The ports on which a name is worth trying. Raises Refused if there are none."""
    if ports := sorted({rule.port for rule in rules if rule.matches(host)}):
        return ports
    raise Refused(host, _unmatched(rules), host)


def require_match(rules: Sequence[Rule], host: str, port: int) -> list[Rule]:
    """The rules that match. This comes before any look-up, so that DNS carries no data out."""
    if matching := [rule for rule in rules if rule.port in (0, port) and rule.matches(host)]:
        return matching
    address = as_address(host)
    if address and (reason := _why_forbidden(unwrapped(address))):
        raise Refused(endpoint(host, port), reason)
    raise Refused(endpoint(host, port), _unmatched(rules), endpoint(host, port))


def check_address(
    rules: Sequence[Rule], host: str, port: int, address: Address, allow_loopback: bool
) -> None:
    """Raises Refused unless `host`, which a rule matches, may be reached at this address."""
    named = any(rule.port in (0, port) and (rule.hosts == host or rule.covers(address)) for rule in rules)
    destination, forms, address = endpoint(host, port), (address, unwrapped(address)), unwrapped(address)
    if reason := _why_forbidden(address):
        raise Refused(destination, reason)
    for excepted in () if named else (rule.excepted for rule in rules if rule.excepted):
        if any(form in excepted for form in forms) and all(
            rule.hosts == "*" for rule in rules if rule.port in (0, port) and rule.matches(host)
        ):
            raise Refused(destination, f"the rule !{excepted} excludes it", destination)
    if address.is_loopback and not allow_loopback:
        raise Refused(destination, "the host's loopback needs `ax up --allow-loopback`")
    if not named and (not address.is_global or (isinstance(address, IPv6Address) and address.is_site_local)):
        raise Refused(destination, "a wildcard does not reach a private address", destination)


def _why_forbidden(address: Address) -> str:
    if address.is_link_local or address in _METADATA:
        return "link-local and cloud metadata addresses are never reachable"
    is_this_network = isinstance(address, IPv4Address) and address.packed[0] == 0
    if is_this_network or address.is_multicast or (address.is_reserved and not address.is_loopback):
        return "reserved and multicast addresses are never reachable"
    return ""


def _unmatched(rules: Sequence[Rule]) -> str:
    return "no egress rule matches" if rules else "there are no egress rules"
