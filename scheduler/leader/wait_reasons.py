"""Explains why a wanted actor does not run yet. It names no other actor, which may be another tenant's."""

from __future__ import annotations

from scheduler.actor import State
from scheduler.leader.occupancy import Occupancy
from scheduler.leader.state import Entry


def why_waiting(entry: Entry, occupancy: Occupancy, queued: int) -> str:
    """The reason in words. Empty if nothing waits for the actor."""
    if entry.ticket is None:
        if entry.waking is None or (activation := entry.activation) is None or activation.open:
            return ""
        doing = "starting" if entry.actor.state is State.RESUMING else "being saved or ended"
        return f"it is {doing} on worker {activation.worker.info.name}"
    occupancy.refresh()
    if allowance := occupancy.quotas.holding(entry.ticket):
        return allowance.why_waiting()
    demand, queue = entry.ticket.demand, f"the queue holds {queued}"
    if (room := occupancy.rooms.roomiest(demand)) is None:
        return "no worker is taking actors"
    if (free := occupancy.rooms.coming(demand)) and not free.load.leaving:
        who = "actors" if entry.awaited else "actors with no caller"
        return f"{who} are woken a few at a time, and {queue}"
    if room.capacity < demand.charge(room.worker):
        return f"other programs need the node's memory, which leaves its worker {room.capacity >> 20} MiB"
    others = ", ".join(f"{count} {doing}" for doing, count in occupancy.doings.most_common() if count > 0)
    return f"no worker has room for it yet, and {queue}. Resident actors: {others}"
