"""Follows what Redis's Sentinels say: which server is the primary, and how many replicas are in step."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple

from redis.asyncio import ConnectionPool, Redis
from redis.exceptions import AuthenticationError, ConnectionError, RedisError

from substrate.storage.sentinel_url import Address, SentinelUrl
from substrate.system.background import Background

POLL_SECONDS = 1
ANSWER_SECONDS = 2
SPREAD_SECONDS = 30  # By then every Sentinel knows of a fail-over, so a lower epoch means new Sentinels.

# Each Sentinel, primary and replica that this process has heard of. Replaced whole, since threads share it.
_heard_of: frozenset[Address] = frozenset()


def known_servers() -> frozenset[Address]:
    return _heard_of


class View(NamedTuple):
    epoch: int  # Rises with each fail-over.
    primary: Address
    is_down: bool
    replicas: int
    in_step: int  # The replicas that answer, and follow the primary.


def choose(last: View | None, answers: Sequence[View], *, is_majority: bool) -> View:
    """The view to act on.

    Replicas also seem out of step from the losing side of a partition, where writes are about to be lost.
    So it takes a majority that sees the primary to lower their number.
    """
    newest = max(answers, key=lambda view: (view.epoch, view.in_step))
    is_sure = is_majority and not any(view.is_down for view in answers)
    if last and last.primary == newest.primary and not is_sure:
        return newest._replace(in_step=max(newest.in_step, last.in_step))
    return newest


class Sentinels:
    def __init__(self, url: SentinelUrl) -> None:
        self.view: View | None = None
        self._name, self._seen_at = url.name, 0.0
        options = {"protocol": 2, "decode_responses": True, **url.sentinel_options}
        self._clients = {
            (host, port): Redis.from_pool(ConnectionPool(host=host, port=port, **options))
            for host, port in url.sentinels
        }
        self._background = Background()
        self._refreshing: asyncio.Task[View] | None = None

    async def start(self) -> None:
        await self.refresh()
        self._background.start(self._poll())

    async def close(self) -> None:
        await self._background.cancel()
        for client in self._clients.values():
            await client.aclose()

    async def refresh(self) -> View:
        """Ask again. If no Sentinel answers the last view stands, and without one it raises."""
        if not self._refreshing or self._refreshing.done():
            self._refreshing = self._background.start(self._ask_all(), awaited=True)
        return await asyncio.shield(self._refreshing)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self.refresh()

    async def _ask_all(self) -> View:
        answers: list[View] = []
        problems: list[str] = []
        majority = len(self._clients) // 2 + 1
        for asked in asyncio.as_completed([self._background.start(self._ask(at)) for at in self._clients]):
            if isinstance(answer := await asked, str):
                problems.append(answer)
            elif not self._is_outdated(answer):
                answers.append(answer)
            if len(answers) == majority:
                break
        if answers:
            self.view = choose(self.view, answers, is_majority=len(answers) == majority)
            self._seen_at = time.monotonic()
        if not self.view:
            raise ConnectionError(
                f'no Sentinel gave the primary "{self._name}": {"; ".join(sorted(problems))}'
            )
        return self.view

    def _is_outdated(self, answer: View) -> bool:
        is_recent = time.monotonic() - self._seen_at < SPREAD_SECONDS
        return self.view is not None and answer.epoch < self.view.epoch and is_recent

    async def _ask(self, sentinel: Address) -> View | str:
        """One Sentinel's view, or why it has none."""
        global _heard_of
        pipeline = self._clients[sentinel].pipeline(transaction=False)
        for question in ("GET-MASTER-ADDR-BY-NAME", "MASTER", "REPLICAS", "SENTINELS"):
            pipeline.execute_command("SENTINEL", question, self._name)
        where = "{}:{}".format(*sentinel)
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                replies = await pipeline.execute(raise_on_error=False)
        except AuthenticationError:
            return f"{where} refuses the login: give its password as ?sentinel_password=..."
        except (RedisError, OSError) as error:
            return f"{where}: {str(error) or 'it did not answer'}"
        if replies[0] is None:
            return f"{where} watches no primary of that name"
        if refusals := [reply for reply in replies if isinstance(reply, Exception)]:
            return f"{where} does not answer as a Sentinel ({refusals[0]})"
        watched, replicas, others = _fields(replies[1]), [*map(_fields, replies[2])], map(_fields, replies[3])
        primary = replies[0][0], int(replies[0][1])  # In a fail-over, `watched` is still the old one.
        _heard_of |= {primary, *map(_address, (watched, *replicas, *others))}
        is_settled = _address(watched) == primary
        in_step = sum(map(_is_in_step, replicas)) if is_settled else 0
        is_down = is_settled and not _is_up(watched)
        return View(int(watched["config-epoch"]), primary, is_down, len(replicas), in_step)


def _fields(words: list[str]) -> dict[str, str]:
    return dict(zip(words[::2], words[1::2], strict=True))


def _address(server: dict[str, str]) -> Address:
    return server["ip"], int(server["port"])


def _is_up(server: dict[str, str]) -> bool:
    return not {"s_down", "disconnected"} & {*server["flags"].split(",")}


def _is_in_step(replica: dict[str, str]) -> bool:
    """One that is being promoted still counts, so the old primary's last writes are not acknowledged."""
    return _is_up(replica) and replica["master-link-status"] == "ok"
