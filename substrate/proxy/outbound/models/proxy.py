"""Proxies an actor's call to its Model's provider: adds the key, reserves tokens and meters the reply."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, replace
from http import HTTPStatus

import msgspec

from scheduler import Actor
from substrate.errors import ConnectionLost, Error, NotFound, PermissionDenied
from substrate.model import providers
from substrate.model.providers import OWN_USER_AGENT, PROVIDERS, Api, Json, Provider, decode_object
from substrate.model.urls import Url
from substrate.proto import control_pb2 as pb
from substrate.proxy.http.http1 import Http1Caller
from substrate.proxy.http.messages import Headers, Reply, Request, send_whole, values
from substrate.proxy.outbound import upstream
from substrate.proxy.outbound.budgets import CallLedger, OverBudget, OverQuota, Reservation, budgets_of
from substrate.proxy.outbound.budgets import Request as BudgetRequest
from substrate.proxy.outbound.connection import OutboundConnection, spec_of
from substrate.proxy.outbound.dialer import Dialer
from substrate.proxy.outbound.models import budget, inputs, requests
from substrate.proxy.outbound.models.budget import Accepted, Cost
from substrate.proxy.outbound.models.calls import CUT_CAUSE, CallCut, Calls, CallStream
from substrate.proxy.outbound.models.history import History
from substrate.proxy.outbound.models.meter import BYTES_PER_TOKEN, EmbeddingMeter, Meter
from substrate.proxy.outbound.models.recording import Recording
from substrate.proxy.outbound.totals import total_name
from substrate.proxy.outbound.upstream import Upstream
from substrate.storage.secrets import Secrets
from substrate.traces.recorder import Traces

SILENCE_SECONDS = 3600
COUNT_SECONDS = 30
MAX_COUNT_BYTES = 64 << 10
_USUAL_HEADERS = ("accept", "user-agent", "idempotency-key", "traceparent", "tracestate")
_ERROR_HEADERS = [(b"Content-Type", b"application/json"), (b"Connection", b"close")]


@dataclass(frozen=True)
class Call:
    provider: Provider
    api: Api
    url: Url
    path: str
    query: str
    headers: Headers
    body: bytes
    cost: Cost | None  # None for a free call.
    hide_usage: bool
    compatible: bool  # The server is not the provider's own.
    model: str  # As the body names it. Google's calls name it in the path.

    @property
    def target(self) -> str:
        path = providers.upstream_path(self.provider, self.url.path, self.path)
        return f"{path}?{self.query}" if self.query else path

    @property
    def most_tokens(self) -> int:
        return self.cost.most if self.cost else 0

    def fields(self) -> Json:
        return decode_object(self.body, "the request's body")


@dataclass
class Exchange:
    """A model call in progress, with its actor and the actor's connection."""

    connection: OutboundConnection
    stream: CallStream
    caller: Http1Caller
    actor: Actor
    route: pb.ModelRoute
    call: Call
    recording: Recording
    streamed: bool = False


def prepare(route: pb.ModelRoute, path: str, request: Request, body: bytes) -> Call:
    """Validate the actor's request and build the call to the provider, without the key."""
    provider = PROVIDERS[route.provider]
    api = provider.api_of(path)
    if api is None or request.method != api.method:
        asked = f"{request.method.decode()} {path[:200]}"
        raise PermissionDenied(
            f"a Model takes only generation, embeddings, token counts and lists, not {asked}"
        )
    fields = {} if api is Api.LIST else decode_object(body, "the request's body")
    if route.model and route.provider != "google" and not fields.get("model"):
        fields["model"] = route.model
    parameters = decode_object(route.parameters_json or "{}", "a Model's parameters")
    url = Url.parse(route.base_url or provider.base_url)
    compatible = url.host != Url.parse(provider.base_url).host
    requests.fill(api, fields, parameters, compatible=compatible)
    hide_usage = requests.require_meterable(api, fields)
    query = "&".join(filter(None, (url.query, requests.passed_query(api, request.target.decode()))))
    headers = upstream.filter_headers(
        request.headers, lambda name: name in _USUAL_HEADERS or name.startswith(provider.headers)
    )
    headers += [(b"Content-Type", b"application/json"), (b"Accept-Encoding", b"identity")]
    # Encoded anew, so that the provider reads exactly what we read.
    body = b"" if api is Api.LIST else msgspec.json.encode(fields)
    cost = None if api.is_free else budget.cost_of(api, fields, len(body))
    model = str(fields.get("model"))[:200] if body else ""
    return Call(provider, api, url, path, query, headers, body, cost, hide_usage, compatible, model)


class Models:
    def __init__(self, dialer: Dialer, secrets: Secrets, ledger: CallLedger, traces: Traces) -> None:
        self._traces = traces
        self.calls = Calls()
        self._dialer, self._secrets, self._ledger = dialer, secrets, ledger
        self._bodies, self._history = upstream.Bodies(), History()

    async def call(self, connection: OutboundConnection, stream: CallStream, caller: Http1Caller) -> None:
        """Serve one call. An error is sent to the caller and also raised, so that it can be counted."""
        path = caller.request.target.decode().partition("?")[0]
        actor = await connection.actor()
        route, rest = providers.find_route(spec_of(actor.spec).access.models, path)
        name = route.provider if route else path.lstrip("/").partition("/")[0]
        provider = PROVIDERS.get(name, PROVIDERS["openai"])
        if status := requests.probe_status(caller.request):
            refusal = provider.error(status, "a Model takes only plain HTTP calls of its API")
            await send_whole(caller, status, _ERROR_HEADERS, msgspec.json.encode(refusal))
            return
        about = {"model": route.name if route else "", "provider": name[:80], "path": (rest or path)[:200]}
        recording = Recording(self._traces, actor, about)
        try:
            async with self._bodies.read(actor.id, caller) as body:
                if not route:
                    raise NotFound(f"actor {actor} has no Model at {path[:200]}")
                call = prepare(route, rest, caller.request, bytes(body))
                exchange = Exchange(connection, stream, caller, actor, route, call, recording)
                recording.fields["model_id"] = _model_id(call)
                recording.set_request(call.api, call.body)
                try:
                    await self._admit(exchange)
                except CallCut as cut:
                    if exchange.streamed and caller.replying:
                        await caller.write_body(_error_event(call.api, provider, cut))
                    raise
        except Error as error:
            recording.finish(str(error))
            has_left = connection.stream.flow.error or isinstance(error, CallCut)
            if route and not has_left:
                why = f'a call to Model "{route.name}" failed: {error}'
                over_budget, over_quota = isinstance(error, OverBudget), isinstance(error, OverQuota)
                self._ledger.count_failure(actor.id, why, over_budget=over_budget, over_quota=over_quota)
            if not caller.replying:
                answer = msgspec.json.encode(provider.error(error.http_status, str(error)))
                await send_whole(caller, error.http_status, _ERROR_HEADERS, answer)
            raise
        finally:
            if recording.is_sent:
                recording.finish("the call was cut before its reply was complete")

    async def _admit(self, exchange: Exchange) -> None:
        """Reserve the call's tokens and send it. During a shutdown it waits, with nothing reserved."""
        had_no_leader = await self._ledger.wait_until_ready()
        stream, actor, prepared = exchange.stream, await exchange.connection.actor(), exchange.call
        budgets = [each if prepared.cost else replace(each, limit=0) for each in budgets_of(actor)]
        if prepared.cost:
            budgets.append(await self._ledger.quota_of(actor.atespace))
        limited = any(each.limit for each in budgets)
        if limited and prepared.cost and prepared.cost.input.open_ended:
            raise PermissionDenied(f"a token budget cannot cover this call: {prepared.cost.input.why_large}")
        while True:
            waited = exchange.recording.keeps_bodies and await self._traces.writer.wait_for_room()
            was_closed = not self.calls.is_open
            await stream.wait_until_open()
            await _require_caller(exchange, after_waiting=was_closed or waited or had_no_leader)
            call = replace(prepared, headers=prepared.headers + await self._key_header(exchange))
            if limited and call.most_tokens > await self._ledger.room(budgets):
                call = await self._counted(call)
            wanted = _budget_request(actor, exchange.route.name, call)
            async with self._ledger.reserve(actor.id, budgets, wanted) as reservation:
                if not self.calls.is_open:
                    continue
                exchange.call = call
                async with stream.in_flight(exchange.route.name):
                    with self._waiting_for_model(exchange):
                        last = await self._send(exchange, reservation)
            exchange.recording.finish()
            await self._traces.writer.hand_over()
            await self._ledger.save()  # Before the reply ends, so that whoever has it also sees its count.
            await exchange.caller.write_body(last)
            await exchange.caller.end_body([])
            return

    def _waiting_for_model(self, exchange: Exchange) -> AbstractContextManager[None]:
        if not exchange.call.cost:  # A free call is quick.
            return nullcontext()
        actor, scheduler = exchange.actor, exchange.connection.scheduler
        return self._history.waiting(
            actor.id, f"{actor.atespace}/{exchange.route.name}", scheduler.expect_idle
        )

    async def _counted(self, call: Call) -> Call:
        """The call with the provider's count of its input, if there is one, in place of our loose bound."""
        if not call.cost or call.api is Api.EMBED:
            return call
        path, fields = inputs.count_request(call.api, call.path, call.fields())
        headers = [
            each for each in call.headers if each[0].lower() not in (b"user-agent", b"idempotency-key")
        ]
        headers.append((b"User-Agent", OWN_USER_AGENT.encode()))
        query = "&".join(pair for pair in call.query.split("&") if pair != "alt=sse")
        target = replace(call, path=path, query=query).target
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(COUNT_SECONDS), self._connected(call.url) as provider:
                reply, answer = await provider.ask(b"POST", target, headers, msgspec.json.encode(fields)), b""
                while len(answer) < MAX_COUNT_BYTES and (piece := await provider.read()):
                    answer += piece
            if reply.status == HTTPStatus.OK and (count := inputs.read_count(decode_object(answer, "it"))):
                return replace(call, cost=replace(call.cost, input=inputs.Input(count)))
        return call

    async def _send(self, exchange: Exchange, reservation: Reservation) -> bytes:
        """Send the call, relay its reply and charge for it. Returns the reply's last, unwritten bytes."""
        call, recording = exchange.call, exchange.recording
        meter: Meter | None = None  # Set while the provider may bill the call.
        asked = f"{exchange.actor.id} {call.url.authority} {call.path[:200]} {call.model}"
        cut, refused = "", False
        try:
            async with AsyncExitStack() as attempt:
                for body in _bodies(call, reservation.tokens, self._history.accepted(asked)):
                    await attempt.aclose()
                    meter = None
                    provider = await attempt.enter_async_context(self._connected(call.url))
                    await _require_caller(exchange, after_waiting=reservation.waited)
                    meter = _meter(call, events=False)
                    recording.set_request(call.api, body)
                    recording.is_sent, provider.on_read = True, recording.add_reply
                    # Even if the caller leaves now, the provider bills the call, so we wait for its count.
                    async with asyncio.timeout(SILENCE_SECONDS):
                        reply = await provider.ask(call.api.method, call.target, call.headers, body)
                    if reply.status != HTTPStatus.BAD_REQUEST:
                        break
                    refused = True
                if refused and call.cost and reply.status == HTTPStatus.OK:
                    accepted = budget.accepted(call.api, msgspec.json.decode(body), call.cost.input.most)
                    self._history.record_accepted(asked, accepted)
                content_type = b"".join(values(reply.headers, b"content-type")).lower()
                exchange.streamed = b"text/event-stream" in content_type
                recording.fields |= {"status": reply.status, "streamed": exchange.streamed}
                meter = _meter(call, events=exchange.streamed) if reply.status < 300 else None
                if not meter:
                    await self._relay_unmetered(exchange, provider, reply)
                    return b""
                return await _relay_metered(exchange, provider, reply, meter, reservation)
        except asyncio.CancelledError:
            cut = f'a call to Model "{exchange.route.name}" was cut because {CUT_CAUSE}'
            raise
        finally:
            if meter:
                self._charge(exchange, reservation, meter)
            if cut:
                self._ledger.count_cut(exchange.actor.id, cut)

    async def _relay_unmetered(self, exchange: Exchange, provider: Upstream, reply: Reply) -> None:
        """Relay a free call's reply, or the provider's error, which is also recorded for `ax describe`."""
        try:
            await exchange.connection.unless_reset(provider.relay(reply, exchange.caller))
        finally:
            if exchange.call.cost:
                answer = exchange.recording.provider_error()
                why = f'the provider of Model "{exchange.route.name}" answered {answer}'
                self._ledger.count_failure(exchange.actor.id, why)

    def _charge(self, exchange: Exchange, reservation: Reservation, meter: Meter) -> None:
        provider, cost = exchange.route.provider, exchange.call.cost
        prompt, completion = meter.tokens()
        at_most = 0
        if cost and reservation.tokens and not meter.is_final:
            at_most = reservation.tokens
            if cost.passes == 1:
                at_most = min(at_most, meter.most(cost.input.most, at_most - cost.input.most))
            # Only the provider's own count may take a call past its reservation.
            prompt = min(prompt, at_most)
            completion = min(completion, at_most - prompt)
        exchange.recording.fields |= {"prompt_tokens": prompt, "completion_tokens": completion}
        self._ledger.charge(reservation, prompt, completion, at_most=at_most, provider=provider)
        if error := exchange.recording.error_in_reply():
            exchange.recording.fields["error"] = error[:2000]
            why = f'the provider of Model "{exchange.route.name}" answered with an error: {error}'
            self._ledger.count_failure(exchange.actor.id, why)

    def _connected(self, url: Url) -> AbstractAsyncContextManager[Upstream]:
        return upstream.connected(url, self._dialer.open([url.rule], url.host, url.port, tls=url.tls))

    async def _key_header(self, exchange: Exchange) -> Headers:
        actor, route = exchange.actor, exchange.route
        if not route.secret.name:
            return []
        name, scheme = PROVIDERS[route.provider].key_header
        key = upstream.credential(await self._secrets.text(actor.atespace, route.secret))
        exchange.recording.key = key
        return [(name.encode(), f"{scheme}{key}".encode())]


def _model_id(call: Call) -> str:
    named = re.search(r"/(?:models|tunedModels)/([^/:]+):", call.path)
    return named[1][:200] if named else call.model


def _budget_request(actor: Actor, model: str, call: Call) -> BudgetRequest:
    if not (cost := call.cost):
        return BudgetRequest(model, 0, 0, 0)
    estimate = min(len(call.body) // BYTES_PER_TOKEN, cost.input.most)
    total = total_name(actor.atespace, model, {**actor.labels, **spec_of(actor.spec).access.usage_labels})
    return BudgetRequest(model, estimate, cost.least, cost.most, cost.input.why_large, total)


def _bodies(call: Call, reserved: int, accepted: Accepted | None) -> Iterable[bytes]:
    """The request bodies to try in order. None can pass the reservation; one that fits is unchanged."""
    if not (cost := call.cost) or not reserved or (cost.capped and reserved == cost.most):
        return [call.body]
    limit, compatible = cost.output_within(reserved), call.compatible
    if accepted and not cost.capped and cost.input.most >= accepted.input:
        limit, compatible = max(min(limit, accepted.limit), cost.least_output), accepted.older_name
    return map(msgspec.json.encode, budget.shortened(call.api, call.fields(), limit, compatible=compatible))


def _meter(call: Call, *, events: bool) -> Meter | None:
    if call.api is Api.EMBED:
        return EmbeddingMeter(len(call.body))
    return Meter(call.api, len(call.body), events=events, hide_usage=call.hide_usage) if call.cost else None


async def _require_caller(exchange: Exchange, *, after_waiting: bool) -> None:
    connection = exchange.connection
    actor = await connection.current_actor()
    if not any(route.name == exchange.route.name for route in spec_of(actor.spec).access.models):
        raise PermissionDenied(f'actor {actor} no longer has Model "{exchange.route.name}"')
    # A client that times out closes cleanly, and will retry.
    if connection.stream.flow.error or (after_waiting and connection.stream.flow.peer_ended):
        raise ConnectionLost("the caller has left")


async def _relay_metered(
    exchange: Exchange, provider: Upstream, reply: Reply, meter: Meter, reservation: Reservation
) -> bytes:
    """Relay the reply through the meter. Returns its last, unwritten bytes."""
    connection, caller = exchange.connection, exchange.caller
    # With no length, the caller cannot finish before we have.
    reply.headers = [header for header in reply.headers if header[0].lower() != b"content-length"]

    async def relay() -> None:
        await caller.send_reply(reply)
        while piece := await provider.read():
            await caller.write_body(meter.feed(piece))

    try:
        async with asyncio.timeout(None if exchange.streamed else SILENCE_SECONDS):
            await connection.unless_reset(relay())
    except Error:
        # Hanging up stops a stream's cost. But a whole reply is paid for already, and its count comes last,
        # as does that of hidden reasoning, without which a budget would lose the whole reservation.
        if (
            connection.stream.flow.error
            and meter.hides_tokens
            and (reservation.tokens or not exchange.streamed)
        ):
            async with asyncio.timeout(SILENCE_SECONDS):
                while piece := await provider.read():
                    meter.feed(piece)
            meter.feed(b"")
        raise
    return meter.feed(b"")


def _error_event(api: Api, provider: Provider, error: Error) -> bytes:
    """The server-sent event with which this API reports a failure in the middle of a stream."""
    fields = provider.error(error.http_status, str(error))
    if api is Api.RESPONSES:
        fields |= {"type": "error", "code": "server_error", "message": str(error)}
    name = b"event: error\n" if api in (Api.MESSAGES, Api.RESPONSES) else b""
    return name + b"data: " + msgspec.json.encode(fields) + b"\n\n"
