"""Validates an actor's `Access` (egress, Models, repositories) and derives its guest's settings. No I/O."""

from __future__ import annotations

from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network

from substrate.errors import InvalidArgument
from substrate.model import egress_rules, providers
from substrate.model.urls import Url
from substrate.proto import control_pb2 as pb

CREDENTIALS_PORTS = (7980, 7981, 7982)
MAX_RULES = 1024
MAX_OUTER = 16
MAX_IPV6_ADDRESSES = 256
GIT_PREFIX = "/git/"


def check(access: pb.Access) -> None:
    if max(len(access.outer_rules), len(access.shared_budgets)) > MAX_OUTER:
        raise InvalidArgument(f"an actor has at most {MAX_OUTER} shared budgets and sets of outer rules")
    for rules in rule_sets(access):
        if max(len(rules.egress), len(rules.needs_approval)) > MAX_RULES:
            raise InvalidArgument(f"an actor has at most {MAX_RULES} egress rules")
        egress_rules.parse_rules([*rules.egress, *rules.needs_approval])
    if access.max_tokens < 0 or any(budget.max_tokens < 0 for budget in access.shared_budgets):
        raise InvalidArgument("a token budget cannot be negative")
    if not all(budget.account for budget in access.shared_budgets):
        raise InvalidArgument("a shared budget needs an account")
    for model in access.models:
        if model.provider not in providers.PROVIDERS:
            raise InvalidArgument(
                f"{model.provider[:80]!r} is not a provider: use {', '.join(providers.PROVIDERS)}"
            )
        if model.base_url:
            Url.parse(model.base_url)
        if "\0" in model.name + model.model:
            raise InvalidArgument("a Model's name cannot hold a NUL character")
        providers.decode_object(model.parameters_json or "{}", "a Model's parameters")
    for repository in access.repositories:
        Url.parse(repository.url)


def rule_sets(access: pb.Access) -> list[pb.Access | pb.EgressRules]:
    """The actor's own egress rules, and then the others that its connections must pass."""
    return [access, *access.outer_rules]


def credentials_port(spec: pb.ActorSpec) -> int | None:
    """Where, on its loopback, the sandbox sends the requests that need a credential."""
    if not (spec.access.models or spec.access.repositories):
        return None
    return next(port for port in CREDENTIALS_PORTS if port not in (spec.port, spec.metadata_port))


def literals(spec: pb.ActorSpec) -> list[tuple[str, int]] | None:
    """The single addresses and ports that rules name. None if no rule can match an address."""
    allowed, ipv6 = egress_rules.parse_rules(spec.access.egress), ipv6_literals(spec)
    ranges = [(rule.hosts, rule.port) for rule in allowed if isinstance(rule.hosts, IPv4Network)]
    if not ranges and not ipv6 and all(rule.hosts != "*" for rule in allowed):
        return None
    single = [(hosts[0], port) for hosts, port in ranges if hosts.num_addresses == 1 and port]
    return [(str(address), port) for address, port in single if not address.is_loopback] + ipv6


def ipv6_literals(spec: pb.ActorSpec) -> list[tuple[str, int]]:
    """Each address of the IPv6 rules, with its port or 0. gVisor can make only single addresses local."""
    found: list[tuple[str, int]] = []
    allowed = egress_rules.parse_rules(spec.access.egress)
    ranges = [(rule.hosts, rule.port) for rule in allowed if isinstance(rule.hosts, IPv6Network)]
    for hosts, port in sorted(ranges, key=lambda each: each[0].num_addresses):
        if len(found) + hosts.num_addresses <= MAX_IPV6_ADDRESSES:
            # The first has `::`, `::1` and IPv4's addresses.
            usable = (
                each for each in hosts if int(each) >> 48 and not (each.is_multicast or each.is_link_local)
            )
            found += [(str(address).partition("%")[0], port) for address in usable]
    return found


def rules_request(spec: pb.ActorSpec) -> dict[str, object]:
    return {"op": "rules", "literals": literals(spec)}


def variables(spec: pb.ActorSpec) -> dict[str, str]:
    base = f"http://127.0.0.1:{credentials_port(spec)}"
    return providers.variables(spec.access.models, base) | _git_variables(spec.access.repositories, base)


def _git_variables(routes: Iterable[pb.GitRoute], base: str) -> dict[str, str]:
    """Variables that redirect git to our proxy for these repositories. Clones still show the real URL."""
    found = {}
    for index, route in enumerate(routes):
        scheme, _, rest = route.url.rstrip("/").partition("://")
        found["GIT_CONFIG_COUNT"] = str(index + 1)
        found[f"GIT_CONFIG_KEY_{index}"] = f"url.{base}{GIT_PREFIX}{scheme.lower()}/{rest}.insteadOf"
        found[f"GIT_CONFIG_VALUE_{index}"] = f"{scheme}://{rest}"
    return found
