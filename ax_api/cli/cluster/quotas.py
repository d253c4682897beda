"""`ax set quota` and `ax usage`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, cast

import click

from ax_api.cli.resources import arguments
from ax_api.cli.resources.kinds import ALL_ATESPACES, QUOTA
from ax_api.cli.resources.labels import Selector
from ax_api.cli.resources.tables import resource_table
from ax_api.cli.session import SLOW, Session, pass_session
from ax_api.cli.text import NONE, table
from substrate.client import quotas
from substrate.proto import control_pb2 as pb


@click.group("set")
def set_command() -> None:
    """Set an atespace's quota.

    \b
    Examples:
      ax set quota -a team --running 8 --tokens 50000000
    """


@set_command.command()
@click.option("--running", metavar="N", help="Actors in workers' memory at once. More wait.")
@click.option("--memory", metavar="SIZE", help="The memory that those use. More wait.")
@click.option("--actors", metavar="N", help="Actors in all. More are refused.")
@click.option("--storage", metavar="SIZE", help="What its actors hold. Past it, new ones are refused.")
@click.option("--tokens", metavar="N", help="Tokens of all its model calls so far. More are refused.")
@pass_session
def quota(session: Session, /, **given: str | None) -> None:
    """Limit what an atespace may use. Limits that are not given stay, and `none` removes one.

    \b
    Examples:
      ax set quota -a team --running 8 --memory 16Gi
      ax set quota -a team --tokens none
    """
    if not (limits := {name: _limit(name, text) for name, text in given.items() if text is not None}):
        raise click.UsageError("give --running, --memory, --actors, --storage or --tokens")
    request = pb.Quota(atespace=session.atespace, limits=quotas.amounts(cast(Any, limits)))
    click.echo("\n".join(resource_table(QUOTA, [session.control.SetQuota(request, timeout=SLOW)])))


def _limit(name: str, text: str) -> str | int | None:
    if (text := text.strip()).lower() == "none":
        return None
    if name in quotas.SIZES:
        return text
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise click.UsageError(f"--{name} takes a whole number or `none`, not {text[:80]!r}")
    return int(text)


@click.command()
@click.option("--by", "keys", metavar="LABEL", multiple=True, help="A row for each value of this label.")
@arguments.selector_option
@click.option("-A", "--all-atespaces", is_flag=True, help="Cover every atespace.")
@click.option("-o", "--output", type=click.Choice(["table", "json"]), default="table", help="The format.")
@pass_session
def usage(
    session: Session, keys: Sequence[str], selectors: Sequence[str], all_atespaces: bool, output: str
) -> None:
    """Show the tokens that each Model has used, counting Tasks and actors that have been deleted.

    \b
    Examples:
      ax usage
      ax usage --by team -l stage=prod
      ax usage -A -o json
    """
    selector, by = Selector.parse(*selectors), [key for text in keys for key in text.split(",")]
    found = _totals(session, ALL_ATESPACES if all_atespaces else session.atespace, selector.equalities)
    totals = quotas.summed((one for one in found if selector.matches(one.labels)), by)
    if output == "json":
        shown = [
            {"atespace": one.atespace, "model": one.model, "labels": dict(one.labels), "calls": one.calls}
            | {"promptTokens": one.prompt_tokens, "completionTokens": one.completion_tokens}
            for one in totals
        ]
        click.echo(json.dumps(shown, indent=2))
        return
    header = ["ATESPACE", "MODEL", *(key.upper() for key in by), "CALLS", "PROMPT", "COMPLETION", "TOTAL"]
    rows = [
        [
            one.atespace,
            one.model,
            *(one.labels.get(key) or NONE for key in by),
            one.calls,
            one.prompt_tokens,
            one.completion_tokens,
            one.prompt_tokens + one.completion_tokens,
        ]
        for one in totals
    ]
    click.echo("\n".join(table([header, *rows])))


def _totals(session: Session, atespace: str, labels: dict[str, str]) -> Iterator[pb.TokenTotal]:
    request = pb.ListRequest(atespace=atespace, labels=labels)
    while True:
        page = session.control.ListUsage(request)
        yield from page.totals
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token
