from ipaddress import ip_address

import pytest

from substrate.model.approval_rules import hosts_to_approve
from substrate.model.egress_rules import Refused, parse_rules

RESOLVED = {"prod.test": [ip_address("8.8.8.8"), ip_address("10.0.0.8")]}


def needed(plain, held, destination, *addresses):
    host, _, port = destination.rpartition(":")
    allowed, found = parse_rules([*plain.split(), *held.split()]), [ip_address(each) for each in addresses]
    return set(hosts_to_approve(allowed, parse_rules(held.split()), host, int(port), found, RESOLVED))


@pytest.mark.parametrize(
    ("plain", "held", "destination", "address", "host"),
    [
        ("", "prod.test:443", "prod.test:443", "8.8.8.8", "prod.test"),
        ("prod.test:443", "prod.test:443", "prod.test:443", "8.8.8.8", "prod.test"),
        ("prod.test:443", "prod.test", "prod.test:443", "8.8.8.8", "prod.test"),
        # Another port.
        ("*", "prod.test:443", "prod.test:22", "8.8.8.8", "prod.test"),
        ("prod.test", "prod.test:443", "prod.test:22", "8.8.8.8", "prod.test"),
        ("*.test:22", "prod.test:443", "prod.test:22", "8.8.8.8", "prod.test"),
        # Its address, however that is written, or another name for it.
        ("*", "prod.test", "8.8.8.8:443", "8.8.8.8", "prod.test"),
        ("*", "prod.test", "::ffff:8.8.8.8:443", "::ffff:8.8.8.8", "prod.test"),
        ("*", "prod.test", "64:ff9b::808:808:443", "64:ff9b::808:808", "prod.test"),
        ("10.0.0.0/8", "prod.test", "10.0.0.8:443", "10.0.0.8", "prod.test"),
        ("10.0.0.8:443", "prod.test:443", "10.0.0.8:443", "10.0.0.8", "prod.test"),
        ("*", "prod.test", "alias.test:443", "8.8.8.8", "prod.test"),
        ("*", "8.8.8.8", "alias.test:443", "8.8.8.8", "8.8.8.8"),
        ("*.test", "10.0.0.0/8", "db.test:5432", "10.1.1.1", "db.test"),
        # An address that may be the host's.
        ("*", "prod.test", "9.9.9.9:443", "9.9.9.9", "9.9.9.9"),
        ("10.0.0.0/8", "*.prod.test", "10.1.1.1:443", "10.1.1.1", "10.1.1.1"),
        # Each host below a wildcard is decided by itself.
        ("*", "*.prod.test", "a.prod.test:443", "9.9.9.9", "a.prod.test"),
        ("pypi.test", "*", "other.test:443", "9.9.9.9", "other.test"),
    ],
)
def test_there_is_no_way_round_a_rule(plain, held, destination, address, host):
    assert needed(plain, held, destination, address) == {host}


@pytest.mark.parametrize(
    ("plain", "held", "destination", "address"),
    [
        ("*", "prod.test", "other.test:443", "9.9.9.9"),
        ("pypi.test", "*", "pypi.test:443", "9.9.9.9"),
        ("*.pypi.test", "*", "files.pypi.test:443", "9.9.9.9"),
        ("docs.prod.test", "*.prod.test", "docs.prod.test:443", "9.9.9.9"),
        ("prod.test:80", "prod.test:443", "prod.test:80", "8.8.8.8"),
        ("10.0.0.0/8", "prod.test", "10.1.1.1:443", "10.1.1.1"),
        ("10.1.0.0/16", "10.0.0.0/8", "10.1.1.1:443", "10.1.1.1"),
    ],
)
def test_what_a_rule_does_not_lead_to_or_a_narrower_one_allows_is_free(plain, held, destination, address):
    assert needed(plain, held, destination, address) == set()


def test_a_name_is_held_before_it_is_looked_up_and_approval_opens_no_other_port():
    assert needed("", "*.prod.test:443", "secret.prod.test:443") == {"secret.prod.test"}
    with pytest.raises(Refused):
        needed("", "prod.test:443", "prod.test:22")
