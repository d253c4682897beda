"""Talk to a registry through skopeo, with the credentials that Docker would use."""

import base64
import hashlib
import ipaddress
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from substrate.errors import ImageError, InvalidArgument
from substrate.images import oci
from substrate.images.limits import Limits
from substrate.provision import Report
from substrate.provision.programs import conda_program

DOCKER_HUB = "docker.io"
DOCKER_HUB_LOGIN = "https://index.docker.io/v1/"
STALL_SECONDS = 60
MAX_REFERENCE_LENGTH = 512

_COPY = ("copy", "--quiet", "--remove-signatures", "--dest-oci-accept-uncompressed-layers", "--retry-times=2")
_REFUSED = r"unauthorized|authentication required|denied|invalid username|forbidden|(status|code):? 40[13]\b"
_NOT_FOUND = r"manifest unknown|name unknown|not found|(status|code):? 404\b"
_HOST = r"(?:[A-Za-z0-9](?:[A-Za-z0-9.-]*[A-Za-z0-9])?|\[[0-9A-Fa-f:]+\])(?::[0-9]{1,5})?"
_NAME = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REST = rf"({_NAME}(?:/{_NAME})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}))?"


class RegistryUnavailable(ImageError):
    """The registry did not answer: it is down, out of reach, or limits our requests."""


@dataclass(frozen=True)
class Reference:
    host: str
    path: str
    tag: str
    digest: str | None

    @property
    def repository(self) -> str:
        return f"{self.host}/{self.path}"

    @property
    def is_loopback(self) -> bool:
        name = re.sub(r":[0-9]+$", "", self.host).strip("[]")
        with suppress(ValueError):
            return ipaddress.ip_address(name).is_loopback
        return name == "localhost"


def parse_reference(text: str) -> Reference:
    """Read `[HOST/]NAME[:TAG][@DIGEST]` as Docker does."""
    host, slash, rest = text.removeprefix("docker://").partition("/")
    if not (slash and ("." in host or ":" in host or host == "localhost")):
        host, rest = DOCKER_HUB, host + slash + rest
    is_plausible = len(text) <= MAX_REFERENCE_LENGTH and re.fullmatch(_HOST, host)
    if not (found := is_plausible and re.fullmatch(_REST, rest, re.ASCII)):
        raise InvalidArgument(
            f"{text[:100]!r} is not an image reference. Write [HOST/]NAME[:TAG][@sha256:HEX] "
            "with NAME in lower case, such as python:3.12, or docker-archive:/path/file.tar."
        )
    path, tag, digest = found.groups()
    host = DOCKER_HUB if host == "index.docker.io" else host
    if host == DOCKER_HUB and "/" not in path:
        path = f"library/{path}"
    return Reference(host, path, tag or "latest", digest)


class Registry:
    """The repository that `reference` names."""

    def __init__(self, reference: Reference, report: Report | None) -> None:
        self._reference, self._report = reference, report
        self._verify = "false" if reference.is_loopback else "true"  # Without it, plain HTTP works too.

    def resolve_tag(self, patience: float = STALL_SECONDS) -> str:
        return "sha256:" + hashlib.sha256(self._manifest(f":{self._reference.tag}", patience)).hexdigest()

    def download(self, digest: str, layout: Path, limits: Limits, is_known: Callable[[str], bool]) -> None:
        """Write this machine's build of the image as an OCI layout, with zeros for each known layer."""
        digest, manifest = oci.descend(digest, lambda each: self._manifest(f"@{each}"))
        limits.check(sum(layer.size for layer in manifest.layers or []))
        layout.mkdir()
        for layer in manifest.layers or []:
            if not layer.is_foreign and is_known(oci.checked_digest(layer.digest)):
                # skopeo skips a blob that the layout seems to have.
                (blob := layout.joinpath("blobs", *layer.digest.split(":"))).parent.mkdir(0o755, True, True)
                blob.touch()
                os.truncate(blob, layer.size)
        source = f"docker://{self._reference.repository}@{digest}"
        self._skopeo([*_COPY, f"--src-tls-verify={self._verify}", source, "oci:."], layout, limits)

    def _manifest(self, suffix: str, patience: float = STALL_SECONDS) -> bytes:
        source = f"docker://{self._reference.repository}{suffix}"
        with tempfile.TemporaryDirectory(prefix="ax-pull-") as folder:
            arguments = ["inspect", "--raw", f"--tls-verify={self._verify}", source]
            return self._skopeo(arguments, Path(folder), Limits(), patience)

    def _skopeo(
        self, arguments: list[str], cwd: Path, limits: Limits, patience: float = STALL_SECONDS
    ) -> bytes:
        skopeo = conda_program("skopeo", "skopeo", self._report)
        with tempfile.TemporaryDirectory(prefix="ax-pull-") as private:
            # Our own files, so that the machine's Podman settings neither redirect nor weaken a pull.
            Path(private, "auth.json").write_text(json.dumps(_credentials(self._reference.host)))
            settings = {
                "REGISTRY_AUTH_FILE": f"{private}/auth.json",
                "CONTAINERS_REGISTRIES_CONF": os.devnull,
                "DOCKER_CONFIG": private,
                "HOME": private,
                "XDG_CONFIG_HOME": private,
                "XDG_DATA_HOME": private,
                "_CONTAINERS_ROOTLESS_UID": "1",  # Or root's skopeo keeps a cache in /var/lib.
            }
            with subprocess.Popen(
                [skopeo, "--insecure-policy", f"--registries.d={private}", *arguments],
                cwd=cwd,
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            ) as process:
                try:
                    output, complaint = self._watch(process, cwd, limits, patience)
                finally:
                    process.kill()
        if process.returncode:
            raise self._error(complaint.decode(errors="replace"))
        return output

    def _watch(
        self, process: subprocess.Popen[bytes], folder: Path, limits: Limits, patience: float
    ) -> tuple[bytes, bytes]:
        """Wait, as long as `folder` keeps growing and stays in bounds: a registry may lie about sizes."""
        last_size, last_change = 0, time.monotonic()
        while True:
            with suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=0.5)
            with suppress(FileNotFoundError):  # A blob was renamed as we looked.
                size = sum(path.stat().st_size for path in folder.rglob("*"))
                limits.check(size)
                if size != last_size:
                    last_size, last_change = size, time.monotonic()
            if time.monotonic() - last_change > patience:
                raise RegistryUnavailable(f"{self._reference.host} sent nothing for {patience:g} s")

    def _error(self, complaint: str) -> ImageError:
        """The typed error for skopeo's message. It gives no code, so its text has to be read."""
        last_line = complaint.strip().rpartition("\n")[2]
        message = last_line.partition('msg="')[2].removesuffix('"').replace('\\"', "'") or last_line
        message = "".join(character for character in message[-600:] if character.isprintable())
        if re.search(_REFUSED, message, re.IGNORECASE):
            login = f"docker login {self._reference.host}"
            return ImageError(f"{message}. Check the name; if the image is private, run `{login}`.")
        if re.search(_NOT_FOUND, message, re.IGNORECASE):
            return ImageError(f"{message}. Check the image's name and tag.")
        return RegistryUnavailable(
            f"{message}. HTTPS_PROXY and SSL_CERT_FILE apply; only a loopback registry may use plain HTTP."
        )


class _DockerConfig(msgspec.Struct, rename="camel"):
    auths: dict[str, dict[str, Any]] | None = None
    creds_store: str | None = None
    cred_helpers: dict[str, str] | None = None


def _credentials(host: str) -> dict[str, Any]:
    """Docker's credentials for `host`, as a file that skopeo reads. By itself it ignores `credsStore`."""
    path = Path(os.environ.get("DOCKER_CONFIG") or "~/.docker").expanduser() / "config.json"
    try:
        config = msgspec.json.decode(path.read_text(encoding="utf-8-sig").strip() or "{}", type=_DockerConfig)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise ImageError(f"cannot read Docker's credentials in {path}: {error}") from None
    server = DOCKER_HUB_LOGIN if host == DOCKER_HUB else host
    helper = (config.cred_helpers or {}).get(server) or config.creds_store
    if helper and (login := _ask_helper(helper, server)):
        return {"auths": {host: login}}
    return {"auths": {name: _with_auth(login) for name, login in (config.auths or {}).items()}}


def _ask_helper(helper: str, server: str) -> dict[str, Any] | None:
    """The login from a Docker credential helper, or None if it is absent or has none."""
    with suppress(OSError, subprocess.SubprocessError, ValueError, KeyError):
        command = [f"docker-credential-{helper}", "get"]
        done = subprocess.run(
            command, input=server.encode(), capture_output=True, check=True, timeout=STALL_SECONDS
        )
        answer = json.loads(done.stdout)
        if answer["Username"] == "<token>":
            return _with_auth({"username": "<token>", "identitytoken": answer["Secret"]})
        return _with_auth({"username": answer["Username"], "password": answer["Secret"]})
    return None


def _with_auth(login: dict[str, Any]) -> dict[str, Any]:
    if login.get("auth") or not login.get("username"):
        return login
    pair = f"{login['username']}:{login.get('password', '')}"
    return login | {"auth": base64.b64encode(pair.encode()).decode()}
