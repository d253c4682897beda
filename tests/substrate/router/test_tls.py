import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from substrate.server.front import relay_to


@pytest.fixture
def contexts(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=localhost")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, path = serialization.Encoding.PEM, tmp_path / "tls.pem"
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + secret)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(path)
    server.set_alpn_protocols(["h2", "http/1.1"])
    return server, ssl.create_default_context(cafile=path)


@pytest.mark.parametrize("relayed", [False, True])
@pytest.mark.parametrize("version", ["HTTP/1.1", "HTTP/2"])
async def test_requests_over_tls(cluster, contexts, version, relayed):
    server, trust = contexts
    port = await cluster.listen(cluster.router.handle, ssl=server)
    if relayed:
        port = await cluster.listen(relay_to("127.0.0.1", port, trust), ssl=server)
    await cluster.canned(b"HTTP/1.0 200 OK\r\n\r\n" + bytes(2 << 20))
    url = f"https://127.0.0.1:{port}"
    async with httpx.AsyncClient(verify=trust, http2=version == "HTTP/2", trust_env=False) as client:
        reply = await client.get(url, headers={**cluster.headers(), "connection": "close"})
        assert (reply.http_version, len(reply.content)) == (version, 2 << 20)
        assert (await client.post(url, content=bytes(4 << 20))).status_code == 400
