"""Sends spans to an OpenTelemetry collector, over OTLP/HTTP with JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import unquote

import click
import httpx

PATH = "/v1/traces"
TIMEOUT_SECONDS = 30


def export(collector: str, requests: Iterable[bytes]) -> int:
    """Post each request, and return how many spans the collector took. Raises if it refuses any."""
    url, count = collector.rstrip("/").removesuffix(PATH) + PATH, 0
    try:
        with httpx.Client(headers=_headers(), timeout=TIMEOUT_SECONDS) as client:
            for request in requests:
                if problem := _problem(client.post(url, content=request)):
                    raise click.ClickException(f"after {count} spans, the collector {problem}")
                count += len(json.loads(request)["resourceSpans"][0]["scopeSpans"][0]["spans"])
    except httpx.LocalProtocolError:  # Its message would show the header.
        raise click.ClickException("OTEL_EXPORTER_OTLP_HEADERS must be KEY=VALUE,KEY=VALUE") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise click.ClickException(
            f"after {count} spans, the collector could not be reached: {error}"
        ) from None
    return count


def _headers() -> dict[str, str]:
    """With those in OpenTelemetry's own variable, which is how a collector's key is given."""
    pairs = (pair.partition("=") for pair in os.environ.get("OTEL_EXPORTER_OTLP_HEADERS", "").split(","))
    given = {name.strip(): unquote(value.strip()) for name, _, value in pairs if name.strip()}
    return given | {"Content-Type": "application/json"}


def _problem(reply: httpx.Response) -> str:
    if not reply.is_success:
        return f"answered {reply.status_code}: {reply.text[:300]}"
    with suppress(ValueError, LookupError, TypeError):
        partial = reply.json()["partialSuccess"]
        if int(partial["rejectedSpans"]):
            return f"rejected {partial['rejectedSpans']}: {partial.get('errorMessage', '')}"
    return ""
