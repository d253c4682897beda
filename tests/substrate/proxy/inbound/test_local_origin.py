"""Preview seals, the headers that cross a preview, and the setting for its domain."""

import random
from base64 import b32encode
from urllib.parse import quote

import pytest

from substrate.errors import InvalidArgument
from substrate.model.previews import Seals
from substrate.model.settings import Settings
from substrate.proxy.inbound.local_origin import LocalOrigin

SEALS = Seals(b"k" * 32)
OWN, OTHER = (f"{port}-{SEALS.make('a' * 16, port, 99, bytes(32))}.preview.test" for port in (8888, 80))


def inward(value):
    sent = [(b"Any", value.encode())]
    return LocalOrigin(OWN.encode(), 8888, sent, SEALS).request_headers()[0][1].decode()


def outward(name, value):
    origin = LocalOrigin(OWN.encode(), 8888, [(b"Origin", f"https://{OTHER}".encode())], SEALS)
    return origin.reply_headers([(name.encode(), value.encode())])[0][1].decode()


def test_a_seal_opens_with_the_clusters_key_and_for_its_port_alone():
    numbers = random.Random(1)
    for _ in range(200):
        actor, port = b32encode(numbers.randbytes(10)).decode().lower(), numbers.randint(1, 65535)
        digest = numbers.randbytes(32)
        seal = SEALS.make(actor, port, expiry := numbers.randrange(2**33), digest).encode()
        assert SEALS.make(actor, port, expiry, digest).encode() != seal
        assert len(b"%d-%s" % (port, seal)) <= 63
        assert Seals(b"k" * 32).open(seal, port) == (actor, expiry, digest[:3])  # On another server.
        assert SEALS.open(seal, port + 1) is Seals(b"x" * 32).open(seal, port) is None


def test_no_seal_goes_in_and_a_foreign_origin_stays_foreign():
    assert inward(f"https://{OWN}/lab?a=1") == "http://localhost:8888/lab?a=1"
    assert inward(f"https://{OTHER}") == "https://80-preview.preview.test"
    assert inward("a=" + quote(f'"{OTHER.upper()}"')) == "a=%2280-preview.PREVIEW.TEST%22"
    for untouched in ("https://example.com", "null", f"Bearer 1-{'a' * 56}"):
        assert inward(untouched) == untouched


def test_replies_are_made_true_for_the_browser():
    assert outward("Location", "http://127.0.0.1:8888/a?b") == f"//{OWN}/a?b"
    for untouched in ("/a", "http://localhost:88889/", "http://localhost:8888@example.com/"):
        assert outward("Location", untouched) == untouched
    assert outward("Set-Cookie", "domain=1; Domain=preview.test; Path=/") == "domain=1; Path=/"
    assert outward("Access-Control-Allow-Origin", inward(f"https://{OTHER}")) == f"https://{OTHER}"


@pytest.mark.parametrize(
    ("settings", "base"),
    [
        ({}, "http://localhost:7"),
        ({"router_listen": "0.0.0.0:8001", "tls_in_front": True}, ""),
        ({"preview_domain": " *.Example.com/", "tls_in_front": True}, "https://example.com"),
        ({"preview_domain": "http://localhost:8001", "tls_in_front": True}, "http://localhost:8001"),
    ],
)
def test_the_domain(settings, base):
    assert Settings("home", **settings).preview_base(7) == base


@pytest.mark.parametrize("domain", ["10.0.0.1", "example.com/path", "a b", "ftp://example.com"])
def test_a_domain_that_cannot_have_subdomains_is_refused(domain):
    with pytest.raises(InvalidArgument, match="--preview-domain"):
        Settings("home", preview_domain=domain).validate()
