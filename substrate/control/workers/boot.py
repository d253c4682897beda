"""Sends a guest what it needs after a boot or restore: its command, environment and egress rules."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from scheduler import Actor, Scheduler
from substrate.control.workers import git_settings
from substrate.errors import StartFailed
from substrate.images.manifest import DEFAULT_PATH
from substrate.model import access, actor_status, specs
from substrate.net.session import Session
from substrate.proto.control_pb2 import ActorSpec
from substrate.storage.images import StoredImages
from substrate.storage.secrets import Secrets

LISTEN_SECONDS = 30
ANSWER_SECONDS = 30
TRUST_FILE = "/etc/ax/ca-bundle.pem"
TRUST_VARIABLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"),
    *("NODE_EXTRA_CA_CERTS", "PIP_CERT", "REQUESTS_CA_BUNDLE"),
)


def all_workers_offer(scheduler: Scheduler, feature: str) -> bool:
    return all(feature in worker.offers for worker in scheduler.worker_infos())


class Booter:
    def __init__(self, images: StoredImages, secrets: Secrets, scheduler: Scheduler) -> None:
        self._images, self._secrets, self._scheduler = images, secrets, scheduler
        # A company's proxy may sign what it relays, so programs must trust what this server trusts.
        bundle = os.environ.get("SSL_CERT_FILE", "")
        self._trusted = Path(bundle).read_text(errors="replace") if os.path.isfile(bundle) else ""

    async def prepare(self, session: Session, actor: Actor, spec: ActorSpec, *, booted: bool) -> None:
        """Send the boot request, or after a restore the egress rules. Returns once the actor can serve."""
        if not booted and spec.access.egress:
            session.open(access.rules_request(spec)).write_eof()
        if not booted or spec.sandbox_class == specs.PYTHON:
            return
        request = await self._request(actor.atespace, spec)
        if not specs.is_server(spec):
            request["ending"] = actor_status.ending(actor) if actor.files_only else None
        stream = session.open(request)
        with stream.timeout(request["timeout"] + ANSWER_SECONDS, StartFailed("its guest does not answer")):
            await stream.write(spec.log_preface)
            stream.write_eof()
            await stream.read()

    async def _request(self, atespace: str, spec: ActorSpec) -> dict[str, Any]:
        image = await self._images.get(spec.image_digest)
        # An image of format 1 has its owners only where root unpacked it.
        has_owners = image.manifest is not None or os.geteuid() == 0
        can_switch_user = has_owners and all_workers_offer(self._scheduler, specs.IMAGE_USERS)
        env = {"PATH": DEFAULT_PATH} | git_settings.VARIABLES | image.env
        services = {}
        if port := specs.metadata_port(spec):
            services["metadata"] = port
            env["AX_METADATA_URL"] = f"http://127.0.0.1:{port}"
        if port := access.credentials_port(spec):
            services["credentials"] = port
        files = {TRUST_FILE: self._trusted} if self._trusted and spec.access.egress else {}
        env |= dict.fromkeys(TRUST_VARIABLES if files else (), TRUST_FILE) | access.variables(spec)
        env |= spec.env
        for name, source in spec.secret_env.items():
            env[name] = await self._secrets.text(atespace, source)
        return {
            "op": "boot",
            "command": list(spec.command),
            "env": env,
            "cwd": spec.cwd or ("/" if spec.for_image else specs.WORKSPACE),
            "user": spec.user or (image.user if can_switch_user else ""),
            "cpu": spec.cpu,
            "owned": specs.layer_paths(spec),
            "services": services,
            "files": files | ({} if spec.for_image else git_settings.files(image, specs.layer_paths(spec))),
            "literals": access.literals(spec),
            "server": specs.is_server(spec),
            "port": spec.port,
            "timeout": spec.start_timeout or LISTEN_SECONDS,
        }
