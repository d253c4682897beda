"""Turns quotas as people write them into a request, and adds up token totals."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypedDict, cast

from substrate.client.arguments import whole_number
from substrate.model.units import parse_size
from substrate.proto import control_pb2 as pb

NO_LIMIT = -1
SIZES = ("memory", "storage")


class Limits(TypedDict, total=False):
    running: int | None
    memory: int | str | None
    actors: int | None
    storage: int | str | None
    tokens: int | None


def amounts(limits: Limits) -> pb.QuotaAmounts:
    """None removes a limit."""
    if unknown := sorted(set(limits) - set(Limits.__annotations__)):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    found = pb.QuotaAmounts()
    for name, value in cast(dict[str, Any], limits).items():
        if value is None:
            setattr(found, name, NO_LIMIT)
        else:
            setattr(
                found,
                name,
                parse_size(value) if name in SIZES else whole_number(value, name, least=0, most=2**62),
            )
    return found


def summed(totals: Iterable[pb.TokenTotal], by: Sequence[str]) -> list[pb.TokenTotal]:
    """One total for each atespace, Model and value of the labels in `by`."""
    # The server's pages may repeat a total.
    distinct = {(one.atespace, one.model, *sorted(one.labels.items())): one for one in totals}
    sums: dict[tuple[Any, ...], pb.TokenTotal] = {}
    for one in distinct.values():
        labels = {key: value for key, value in sorted(one.labels.items()) if key in by}
        blank = pb.TokenTotal(atespace=one.atespace, model=one.model, labels=labels)
        total = sums.setdefault((one.atespace, one.model, *labels.items()), blank)
        total.calls += one.calls
        total.prompt_tokens += one.prompt_tokens
        total.completion_tokens += one.completion_tokens
    return [sums[key] for key in sorted(sums)]
