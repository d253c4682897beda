import pytest
from prometheus_client import CollectorRegistry

from scheduler import Actor, Event
from substrate.control.metrics.operations import Operations
from substrate.model.limits import Limit


def counted(name, label, kind, detail, lost_work=False, **fields):
    """The values of `label` that one event adds to."""
    registry = CollectorRegistry()
    Operations(registry).event(
        Event(kind, Actor("id", "default", "a", b"", 0, 0.0, **fields), detail, lost_work=lost_work)
    )
    samples = (sample for family in registry.collect() for sample in family.samples)
    return [sample.labels[label] for sample in samples if sample.name == name and sample.value]


@pytest.mark.parametrize(
    ("detail", "causes"),
    [
        (Limit.MEMORY.reason("it used 3 GiB"), ["limit"]),
        (Limit.NODE_MEMORY.reason("the node is full"), ["platform"]),
        ("worker worker-0 was lost", ["platform"]),
        ("requested", []),
    ],
)
def test_lost_work_is_counted_by_whose_fault_it_was(detail, causes):
    assert counted("ax_lost_work_total", "cause", "rolled-back", detail, detail != "requested") == causes


@pytest.mark.parametrize(
    ("detail", "uploaded", "kinds"), [("evicted", 0, ["clean"]), ("memory", 9, ["dirty"]), ("idle", 0, [])]
)
def test_only_a_suspend_for_room_is_an_eviction(detail, uploaded, kinds):
    assert counted("ax_evictions_total", "kind", "suspended", detail, uploaded_bytes=uploaded) == kinds
