"""Counts everything again, to compare with the leader's running sums and indexes."""

from collections import Counter

from scheduler.leader.accounting import accounting_of
from scheduler.leader.occupancy import Totals
from scheduler.placement.room import Load
from tests.scheduler.fakes.clock import now


def miscounts(scheduler):
    """Each sum or index that differs from a rescan, by name."""
    occupancy, doings, slow_leaving = scheduler._occupancy, Counter(), 0
    totals, workers = occupancy.totals(), list(occupancy.workers.values())
    pairs = {}
    for worker in workers:
        room, name = worker.room, worker.info.id
        standings = {each: accounting_of(each, now(), scheduler.policy) for each in worker.activations}
        load = Load(*map(sum, zip(*(accounting.load for accounting in standings.values()), strict=True)))
        doings.update(accounting.doing for accounting in standings.values())
        slow_leaving += load.slow_leaving
        victims = [victim for _, victim in room.idle.victims(now())]
        ranked = {each: (it.size, it.clean, it.priority) for each, it in room.idle._residents.items()}
        short = room.open and room.evictable > 0 and load.activations - load.leaving > 1
        pairs |= {
            f"{name}'s load": (room.load, load),
            f"{name}'s room": ((room.open, room.capacity), (worker.takes_actors, worker.report.memory)),
            f"{name}'s victims": (set(victims), {each for each, it in standings.items() if it.idle}),
            f"{name}'s costs": (ranked, {v: (v.memory, v.clean, v.entry.actor.priority) for v in victims}),
            f"{name}'s in demand": (set(room.in_demand), {a for a, it in standings.items() if it.in_demand}),
            f"{name}'s timed out": (
                set(occupancy.timed_out.get(worker, ())),
                {each for each, accounting in standings.items() if accounting.timed_out},
            ),
            f"{name} overfull": (worker in occupancy.overfull, short and room.coming_memory < 0),
            f"{name}'s reserve": (
                worker in occupancy.below_reserve,
                short and room.coming_memory < room.reserve(),
            ),
        }
    for atespace, allowance in occupancy.quotas.allowances.items():
        own = [a for worker in workers for a in worker.activations if a.entry.actor.atespace == atespace]
        standings = {each: accounting_of(each, now(), scheduler.policy) for each in own}
        queued = {ticket for ticket in scheduler._placer.queue if ticket.atespace == atespace}
        pairs |= {
            f"{atespace}'s use": (
                (allowance.residents, allowance.memory),
                (len(own), sum(a.memory for a in own)),
            ),
            f"{atespace}'s leavers": (allowance._leaving_memory, sum(a.memory * a.leaving for a in own)),
            f"{atespace}'s victims": (
                {rank[-1] for rank in allowance._evictable},
                {each for each, it in standings.items() if it.idle or it.in_demand},
            ),
            f"{atespace}'s tickets": (
                set(allowance.admitted),
                queued if allowance.limits_residents else set(),
            ),
            f"{atespace} waiting": (allowance in occupancy.quotas.waiting, bool(allowance.held)),
        }
    for offers, rankings in occupancy.rooms._by_offers.items():
        rooms = [worker.room for worker in workers if worker.info.offers == offers]
        for name, ranking in rankings._asdict().items():
            keys = [key for room in rooms if (key := ranking._key(room)) is not None]
            pairs[f"the ranking {name}"] = (
                [ranking._key(room) for room in ranking],
                sorted(keys, reverse=True),
            )
    pairs |= {
        "the totals": (totals, Totals(*map(sum, zip(*map(Totals.of, workers), strict=True)))),
        "the slots": (occupancy.slots, sum(worker.info.slots for worker in workers)),
        "the slow leavers": (occupancy.slow_leaving, slow_leaving),
        "the doings": ({doing: count for doing, count in occupancy.doings.items() if count}, doings),
        "the oldest work": (
            occupancy.oldest_unsaved(),
            max((worker.report.oldest_unsaved for worker in workers), default=0.0),
        ),
        "those counted": (set(occupancy._counted), {a for worker in workers for a in worker.activations}),
    }
    return [name for name, (kept, rescanned) in pairs.items() if kept != rescanned]
