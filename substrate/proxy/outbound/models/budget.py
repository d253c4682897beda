"""The most tokens that a call can use, and how to shorten its output so that it fits a budget. No I/O."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from substrate.model.providers import Api, Json
from substrate.proxy.outbound.models import inputs
from substrate.proxy.outbound.models.inputs import Input
from substrate.proxy.outbound.models.requests import as_object, google_config

UNCAPPED_OUTPUT = 128_000  # The limit that a call with none gets, under a budget.
USUAL_MAXIMA = (65_536, 32_768, 16_384, 8192, 4096, 1024)  # Of models' outputs.
MIN_THINKING = 1024  # Anthropic's least `budget_tokens`, which must also be below `max_tokens`.
MIN_RESPONSE = 16  # OpenAI's least `max_output_tokens`.
DEFAULT_FALLBACKS = 2

# Only the names that an API reads: a limit under any other would bound nothing.
_LIMITS = {
    Api.MESSAGES: ("max_tokens",),
    Api.CHAT: ("max_completion_tokens", "max_tokens"),
    Api.RESPONSES: ("max_output_tokens",),
    Api.GENERATE: ("maxOutputTokens", "max_output_tokens"),
}
_CHOICES = ("n", "best_of", "candidateCount", "candidate_count")


@dataclass(frozen=True)
class Cost:
    input: Input
    output: int  # For each choice, with its reasoning.
    least_output: int
    choices: int
    passes: int  # A compaction or a fallback runs the model again.
    capped: bool  # The request itself limits its output.

    @property
    def most(self) -> int:
        return self.passes * (self.input.most + self.choices * self.output)

    @property
    def least(self) -> int:
        return self.passes * (self.input.most + self.choices * self.least_output)

    def output_within(self, tokens: int) -> int:
        return (tokens // self.passes - self.input.most) // self.choices


@dataclass(frozen=True)
class Accepted:
    """Where to start, the next time that a limit is added to a call of the same model."""

    limit: int
    older_name: bool
    input: int  # A provider may refuse only because the input left no room, so a smaller one starts afresh.


def cost_of(api: Api, body: Json, size: int) -> Cost:
    """The token bounds of a call whose encoded body has `size` bytes."""
    if api not in _LIMITS:  # Its output cannot be shortened: it fits whole, or not at all.
        output = 0 if api is Api.EMBED else UNCAPPED_OUTPUT
        return Cost(inputs.bound(api, body, size), output, output, choices=1, passes=1, capped=True)
    settings = _settings(api, body)
    attempts = [settings, *_fallbacks(body)]
    own = _limit(api, settings)
    output = max(UNCAPPED_OUTPUT if own is None else own, *(_limit(api, each) or 0 for each in attempts))
    least = MIN_RESPONSE if api is Api.RESPONSES else 1
    if any(_thinking_budget(each) for each in attempts):
        least = MIN_THINKING + 1
    choices = max(1, *(_number(settings.get(name)) or 1 for name in _CHOICES))
    passes = len(attempts) + DEFAULT_FALLBACKS * isinstance(body.get("fallbacks"), str)
    passes *= 1 + _compacts(body)
    return Cost(inputs.bound(api, body, size), output, min(least, output), choices, passes, own is not None)


def shortened(api: Api, body: Json, limit: int, *, compatible: bool) -> Iterator[Json]:
    """The body with at most `limit` tokens of output, and then others to try if the provider refuses it.

    A provider refuses a limit over the model's own maximum, which we do not know. `compatible` is for others'
    servers, most of which read only the older name of the limit.
    """
    settings = _settings(api, body)
    if _limit(api, settings) is not None:
        yield _with_settings(api, body, _lowered(api, settings, limit))
        return
    unset = {name: value for name, value in settings.items() if name not in _LIMITS[api]}
    for name in reversed(_LIMITS[api]) if api is Api.CHAT and compatible else _LIMITS[api][:1]:
        for tried in (limit, *(usual for usual in USUAL_MAXIMA if usual < limit)):
            yield _with_settings(api, body, _lowered(api, unset | {name: tried}, tried))


def accepted(api: Api, body: Json, input: int) -> Accepted:
    """What it shows that a provider took this body, after it had refused earlier ones from `shortened`."""
    limit = _limit(api, _settings(api, body))
    return Accepted(limit if limit in USUAL_MAXIMA else UNCAPPED_OUTPUT, "max_tokens" in body, input)


def _lowered(api: Api, settings: Json, limit: int) -> Json:
    too_high = (name for name in _LIMITS[api] if settings.get(name) is not None)
    lowered = settings | {name: limit for name in too_high if not 0 < (_number(settings[name]) or 0) <= limit}
    if _thinking_budget(settings) >= limit:  # Leave room for an answer.
        lowered["thinking"] = settings["thinking"] | {"budget_tokens": max(MIN_THINKING, limit * 3 // 4)}
    if fallbacks := _fallbacks(settings):
        lowered["fallbacks"] = [_lowered(api, each, limit) for each in fallbacks]
    return lowered


def _limit(api: Api, settings: Json) -> int | None:
    """The output limit, if any. Some servers take 0 or -1 for none; to Anthropic, 0 means no output."""
    given = [_number(settings[name]) for name in _LIMITS[api] if settings.get(name) is not None]
    valid = [each for each in given if each is not None and each >= (api is not Api.MESSAGES)]
    return max(valid) if given and valid == given else None


def _settings(api: Api, body: Json) -> Json:
    return google_config(body) if api is Api.GENERATE else body


def _with_settings(api: Api, body: Json, settings: Json) -> Json:
    if api is not Api.GENERATE:
        return settings
    rest = {name: value for name, value in body.items() if name != "generation_config"}
    return rest | {"generationConfig": settings}


def _fallbacks(body: Json) -> list[Json]:
    return list(map(as_object, listed)) if isinstance(listed := body.get("fallbacks"), list) else []


def _thinking_budget(settings: Json) -> int:
    return _number(as_object(settings.get("thinking")).get("budget_tokens")) or 0


def _compacts(body: Json) -> bool:
    management = body.get("context_management")
    edits = as_object(management).get("edits", management)
    return isinstance(edits, list) and any(
        str(as_object(edit).get("type")).startswith("compact") for edit in edits
    )


def _number(value: object) -> int | None:
    """The value as an integer. Google and many compatible servers also read 8.0 and "8"."""
    with suppress(ValueError, OverflowError):
        if isinstance(value, int | float | str):
            return int(float(value))
    return None
