"""Builds the parts that write, read and expire traces, for one term of a leader."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from redis.asyncio import Redis

from snapshot import ObjectStore
from substrate.traces.index import TraceIndex
from substrate.traces.reader import TraceReader
from substrate.traces.recorder import Traces
from substrate.traces.retention import Retention
from substrate.traces.writer import TraceWriter


class TraceService:
    def __init__(self, redis: Redis, store: ObjectStore, key: bytes, retention: float) -> None:
        index = TraceIndex(redis)
        self.writer = TraceWriter(index, store, key)
        self.traces = Traces(self.writer)
        self.reader = TraceReader(index, store, key, self.writer)
        self.retention = Retention(redis, index, self.reader, store, retention)
        self.loops = (self.writer.keep_flushing, self.writer.keep_marking)

    def metrics(self) -> Iterator[Metric]:
        counts = self.writer.counts
        lines = CounterMetricFamily("ax_trace_lines", "Lines of traces.", labels=["outcome"])
        for outcome in ("stored", "dropped"):
            lines.add_metric([outcome], counts[outcome])
        yield lines
        yield CounterMetricFamily("ax_trace_bytes", "Sent to the store for traces.", counts["bytes"])
        yield CounterMetricFamily("ax_trace_failures", "Failed tries to store lines.", counts["failures"])
        yield GaugeMetricFamily("ax_trace_unsaved_bytes", "Lines not stored yet.", self.writer.unsaved_bytes)
