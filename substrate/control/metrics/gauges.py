"""The gauges that each scrape reads. They cost time for each worker, and none for an actor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import product

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from scheduler import Scheduler, Stats, WorkerView
from substrate.control.actors.actors import Actors
from substrate.control.maintenance.recovery import Recovery
from substrate.control.metrics.held_bytes import HeldBytes
from substrate.control.peers.proxies import Proxies
from substrate.model.providers import PROVIDERS
from substrate.model.settings import Settings
from substrate.proxy.outbound.ledger import Ledger
from substrate.storage.replicated import lacks_replica
from substrate.traces.service import TraceService

_WORKER_GAUGES: list[tuple[str, str, Callable[[WorkerView], float]]] = [
    ("ax_worker_slots_used", "Slots in use.", lambda v: min(v.resident_count - v.frozen, v.info.slots)),
    ("ax_worker_residents", "Its running and frozen actors.", lambda v: v.resident_count),
    ("ax_worker_memory_bytes", "What its sandboxes use.", lambda v: v.memory_used),
    ("ax_worker_memory_limit_bytes", "What it packs them into.", lambda v: v.info.memory),
    ("ax_worker_memory_capacity_bytes", "What it may fill of that now.", lambda v: v.memory),
]


def read_gauges(
    settings: Settings,
    scheduler: Scheduler,
    actors: Actors,
    ledger: Ledger,
    proxies: Proxies,
    held: HeldBytes,
    tracing: TraceService,
    recovery: Recovery,
) -> Iterator[Metric]:
    stats, workers = scheduler.stats(), scheduler.workers(residents=False)
    outbound = sum(report.outbound for report in proxies.reports.values())
    yield _gauges("ax_actors", "Actors by state.", "state", {s.value: n for s, n in stats.states.items()})
    yield _gauges("ax_actors_by_tier", "Actors by where they are.", "tier", actors_by_tier(stats))
    waiting = {"slot": stats.waiting_for_slot, "save": stats.waiting_for_save}
    yield _gauges("ax_residents_waiting", "Residents that may not run yet.", "reason", waiting)
    for name, text, value in (
        ("ax_slots", "Slots in all workers.", stats.slots),
        ("ax_slots_used", "Slots whose actor runs.", stats.slots_used),
        ("ax_slots_frozen", "Frozen actors.", stats.frozen),
        ("ax_unsaved_actors", "Residents that have run since their snapshot.", stats.residents - stats.clean),
        ("ax_oldest_unsaved_seconds", "The age of the oldest unsaved work.", stats.oldest_unsaved),
        ("ax_checkpoint_interval_seconds", "The intended bound on that age.", settings.checkpoint_every),
        ("ax_held_connections", "Outside connections held for actors.", outbound),
        ("ax_lost_writes", "1 while Redis's lost writes hold the cluster.", bool(recovery.reason)),
        ("ax_redis_unreplicated", "1 while no replica of Redis is in step.", lacks_replica(recovery.redis)),
        ("ax_queue_depth", "Actors that wait for room on a worker.", stats.queue_depth),
        ("ax_quota_waiting", "Actors that wait for their atespace's quota.", stats.waiting_for_quota),
        ("ax_queue_limit", "How many actors callers may wait for.", settings.queue_limit),
        ("ax_queue_oldest_seconds", "The longest wait that is under way.", stats.oldest_wait),
        ("ax_turn_delay_seconds", "How overdue the next timer wake is.", stats.timer_wake_delay),
    ):
        yield GaugeMetricFamily(name, text, value)
    if stats.slots:
        total = sum(stats.states.values())
        yield GaugeMetricFamily("ax_oversubscription", "Actors for each slot.", total / stats.slots)
    if held.total is not None:
        yield GaugeMetricFamily("ax_held_bytes", "Snapshot data in the store.", held.total)
    yield CounterMetricFamily("ax_late_turns", "Timer wakes that came late.", stats.late_timer_wakes)
    calls = CounterMetricFamily("ax_calls", "Calls, by where they found their actor.", labels=["tier"])
    for tier, count in actors.calls_by_tier.items():
        calls.add_metric([tier], count)
    yield calls

    conditions = dict.fromkeys(("ready", "draining", "silent"), 0)
    for view in workers:
        conditions["silent" if not view.answering else "draining" if view.draining else "ready"] += 1
    yield _gauges("ax_workers", "Workers by condition.", "condition", conditions)
    for name, text, read in _WORKER_GAUGES:
        yield _gauges(name, text, "worker", {view.info.name: read(view) for view in workers})

    yield CounterMetricFamily("ax_egress_refusals", "Connections and calls refused.", ledger.refusals)
    yield CounterMetricFamily("ax_model_calls_lost", "Calls lost with their proxy.", len(ledger.cut_calls))
    tokens = CounterMetricFamily("ax_tokens", "Tokens of model calls.", labels=["provider", "kind"])
    for labels in product(PROVIDERS, ("prompt", "completion")):
        tokens.add_metric(labels, ledger.tokens[labels])
    yield tokens
    refusals = CounterMetricFamily("ax_quota_refusals", "Requests that a quota refused.", labels=["quota"])
    for name in ("memory", "actors", "storage"):
        refusals.add_metric([name], scheduler.quota_refusals[name])
    refusals.add_metric(["tokens"], ledger.quota_refusals)
    yield refusals
    yield from tracing.metrics()
    yield from _proxy_metrics(proxies)


def _proxy_metrics(proxies: Proxies) -> Iterator[Metric]:
    reports = proxies.reports
    draining = sum(report.is_draining for report in reports.values())
    conditions = {"ready": len(reports) - draining, "draining": draining}
    yield _gauges("ax_proxies", "Proxies by condition.", "condition", conditions)
    yield CounterMetricFamily("ax_proxies_lost", "Proxies that left without draining.", proxies.departures)
    memory = {name: report.memory for name, report in reports.items()}
    yield _gauges("ax_proxy_memory_bytes", "Its resident memory.", "proxy", memory)
    in_flight = {name: report.model_calls for name, report in reports.items()}
    yield _gauges("ax_proxy_model_calls", "Those in flight.", "proxy", in_flight)
    info = GaugeMetricFamily("ax_proxy_info", "Its router's address on its node.", labels=["proxy", "router"])
    cpu = CounterMetricFamily("ax_proxy_cpu_seconds", "Its CPU time.", labels=["proxy"])
    connections = GaugeMetricFamily("ax_proxy_connections", "Those open.", labels=["proxy", "direction"])
    requests = CounterMetricFamily("ax_proxy_requests", "Those that its router passed on.", labels=["proxy"])
    for name, count in proxies.requests.items():
        requests.add_metric([name], count)
    for name, report in reports.items():
        info.add_metric([name, report.router], 1)
        cpu.add_metric([name], report.cpu_seconds)
        connections.add_metric([name, "inbound"], report.inbound)
        connections.add_metric([name, "outbound"], report.outbound)
    yield from (info, cpu, connections, requests)


def actors_by_tier(stats: Stats) -> dict[str, int]:
    stored = max(sum(stats.states.values()) - stats.residents, 0)
    return {"running": stats.residents - stats.frozen, "frozen": stats.frozen, "stored": stored}


def _gauges(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
