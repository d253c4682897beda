"""Carries one call from an actor to its Model's provider, and the reply back."""

from __future__ import annotations

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import parse_qsl, urlencode

import msgspec

from scheduler import Actor
from substrate.egress import upstream
from substrate.egress.dialer import Dialer
from substrate.egress.ledger import Ledger
from substrate.egress.models import providers, requests
from substrate.egress.models.meter import Meter
from substrate.egress.models.providers import PROVIDERS, Api, Provider
from substrate.egress.upstream import Upstream
from substrate.egress.urls import Url
from substrate.egress.visit import Visit, spec_of
from substrate.errors import ConnectionLost, Error, NotFound, PermissionDenied
from substrate.proto import control_pb2 as pb
from substrate.router.http1 import Http1Caller
from substrate.router.messages import Headers, Reply, Request, values
from substrate.server.records.secrets import Secrets

SILENCE_SECONDS = 3600
_USUAL_HEADERS = ("accept", "user-agent", "idempotency-key", "traceparent", "tracestate")
# Others could hold a key, or leave the usage out of the reply.
_QUERY_PAIRS = (("alt", "sse"), ("alt", "json"), ("beta", "true"))


def account_of(actor: Actor) -> str:
    return f"{actor.atespace}/{spec_of(actor.spec).access.token_account or actor.id}"


@dataclass(frozen=True)
class Call:
    api: Api
    url: Url
    target: str
    headers: Headers
    body: bytes
    most_tokens: int
    hide_usage: bool


def prepare(route: pb.ModelRoute, path: str, request: Request, body: bytes) -> Call:
    """The call as the provider gets it, but for the key."""
    provider = PROVIDERS[route.provider]
    api = provider.api_of(path)
    if request.method != b"POST" or api is None:
        asked = f"{request.method.decode()} {path[:200]}"
        raise PermissionDenied(f"a Model takes only generation and token-count calls, not {asked}")
    fields = requests.decode(body, "the request's body")
    if route.model and route.provider != "google" and not fields.get("model"):
        fields["model"] = route.model
    parameters = requests.decode(route.parameters_json or "{}", "a Model's parameters")
    url = Url.parse(route.base_url or provider.base_url)
    requests.fill(api, fields, parameters, compatible=url.host != Url.parse(provider.base_url).host)
    hide_usage = requests.require_meterable(api, fields)
    asked_for = [
        pair for pair in parse_qsl(request.target.decode().partition("?")[2]) if pair in _QUERY_PAIRS
    ]
    query = "&".join(filter(None, (url.query, urlencode(asked_for))))
    headers = upstream.passed_on(
        request.headers, lambda name: name in _USUAL_HEADERS or name.startswith(provider.headers)
    )
    headers += [(b"Content-Type", b"application/json"), (b"Accept-Encoding", b"identity")]
    # Encoded anew, so that the provider reads exactly what we read.
    body = msgspec.json.encode(fields)
    target = providers.upstream_path(url.path, path) + (f"?{query}" if query else "")
    most_tokens = requests.most_input(body) + requests.most_output(fields)
    return Call(api, url, target, headers, body, most_tokens, hide_usage)


class Models:
    def __init__(self, dialer: Dialer, secrets: Secrets, ledger: Ledger) -> None:
        self.tokens: Counter[tuple[str, str]] = Counter()  # By provider, and "prompt" or "completion".
        self._dialer, self._secrets, self._ledger = dialer, secrets, ledger
        self._bodies = upstream.Bodies()

    async def call(self, visit: Visit, caller: Http1Caller) -> None:
        """Raises as well as answering, so that a refusal can be counted."""
        path = caller.request.target.decode().partition("?")[0]
        actor = await visit.actor()
        route, rest = providers.find_route(spec_of(actor.spec).access.models, path)
        provider = PROVIDERS.get(
            route.provider if route else path.lstrip("/").partition("/")[0], PROVIDERS["openai"]
        )
        try:
            async with self._bodies.read(actor.id, caller) as body:
                if not route:
                    raise NotFound(f"actor {actor} has no Model at {path[:200]}")
                call = prepare(route, rest, caller.request, bytes(body))
                await self._admit(visit, caller, actor, route, call)
        except Error as error:
            if not caller.replying:
                await _send_error(caller, provider, error)
            raise

    async def _admit(
        self, visit: Visit, caller: Http1Caller, actor: Actor, route: pb.ModelRoute, call: Call
    ) -> None:
        account, url = account_of(actor), call.url
        limit, most = (
            (0, 0) if call.api is Api.COUNT else (spec_of(actor.spec).access.max_tokens, call.most_tokens)
        )
        self._ledger.join(actor.id, account)
        async with self._ledger.reserve(account, limit, most) as waited:
            headers = call.headers + await self._key_header(actor, route)
            dialling = self._dialer.open([url.rule], url.host, url.port, tls=url.tls)
            async with upstream.connected(url, dialling) as provider:
                visit.require_current()
                # A client that tires of waiting closes in good order, and will ask again.
                if visit.stream.flow.error or (waited and visit.stream.flow.peer_ended):
                    raise ConnectionLost("the caller has left")
                # Even if the caller leaves now, the provider bills the call, so we wait for its count.
                async with asyncio.timeout(SILENCE_SECONDS):
                    reply = await provider.ask(b"POST", call.target, headers, call.body)
                if call.api is Api.COUNT or reply.status >= 300:
                    await visit.unless_reset(_pass_on(provider, reply, caller))
                    return
                events = b"text/event-stream" in b"".join(values(reply.headers, b"content-type")).lower()
                meter = Meter(call.api, len(call.body), events=events, hide_usage=call.hide_usage)
                try:
                    last = await _pass_on_metered(visit, provider, reply, caller, meter, streamed=events)
                finally:
                    prompt, completion = meter.tokens()
                    self.tokens.update(
                        {(route.provider, "prompt"): prompt, (route.provider, "completion"): completion}
                    )
                    self._ledger.charge(actor.id, account, prompt, completion)
        await self._ledger.save()  # Before the reply ends, so that whoever has it also sees its count.
        await caller.write_body(last)
        await caller.end_body([])

    async def _key_header(self, actor: Actor, route: pb.ModelRoute) -> Headers:
        if not route.secret.name:
            return []
        name, scheme = PROVIDERS[route.provider].key_header
        key = upstream.credential(await self._secrets.text(actor.atespace, route.secret))
        return [(name.encode(), f"{scheme}{key}".encode())]


async def _pass_on(provider: Upstream, reply: Reply, caller: Http1Caller) -> None:
    await caller.send_reply(reply)
    while piece := await provider.read():
        await caller.write_body(piece)
    await caller.end_body([])


async def _pass_on_metered(
    visit: Visit, provider: Upstream, reply: Reply, caller: Http1Caller, meter: Meter, *, streamed: bool
) -> bytes:
    """Returns what is left to write."""
    # With no length, the caller cannot finish before we have.
    reply.headers = [header for header in reply.headers if header[0].lower() != b"content-length"]

    async def stream() -> None:
        await caller.send_reply(reply)
        while piece := await provider.read():
            await caller.write_body(meter.feed(piece))

    async def finish() -> None:
        with suppress(ConnectionLost):
            await caller.send_reply(reply)
        while piece := await provider.read():
            passed = meter.feed(piece)
            with suppress(ConnectionLost):
                await caller.write_body(passed)

    # Hanging up stops a stream's cost. A whole reply is paid for already, and its count comes last.
    await (visit.unless_reset(stream()) if streamed else asyncio.wait_for(finish(), SILENCE_SECONDS))
    return meter.feed(b"")


async def _send_error(caller: Http1Caller, provider: Provider, error: Error) -> None:
    status = error.http_status
    body = msgspec.json.encode(provider.error(status, str(error)))
    headers = [
        (b"Content-Type", b"application/json"),
        (b"Content-Length", b"%d" % len(body)),
        (b"Connection", b"close"),
    ]
    await caller.send_reply(Reply(status, headers, HTTPStatus(status).phrase.encode()))
    if caller.request.method != b"HEAD":
        await caller.write_body(body)
    await caller.end_body([])
