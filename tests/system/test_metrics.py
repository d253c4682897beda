import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import substrate
from tests.substrate.proxy.outbound.rig import HOST, Rig, accept, listening
from tests.support.cluster import Cluster
from tests.support.models import KEY, FakeProvider
from tests.support.programs import Counter, eventually


class Scrape:
    def __init__(self, cluster):
        self.text = httpx.get(f"http://{cluster.addresses['metrics']}/metrics", trust_env=False).text
        self.samples = [
            each for family in text_string_to_metric_families(self.text) for each in family.samples
        ]

    def __call__(self, name, **labels):
        return sum(
            each.value for each in self.samples if each.name == name and labels.items() <= each.labels.items()
        )


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("metrics"), workers=1, slots=1) as cluster:
        yield cluster
        cluster.ax("down", "--force")


@pytest.fixture
def client(own):
    with own.connect("private-atespace") as connected:
        yield connected
        for actor in connected.actors():
            actor.delete()


def test_the_figures_are_what_happened(own, client):
    counter = Counter(client, "private-name")
    assert counter.visit() == "new"
    uploaded = counter.actor.suspend().uploaded_bytes
    assert counter.visit() == "cached"
    client.create()
    with pytest.raises(substrate.NotFound):
        client.get("nobody")

    now = Scrape(own)
    assert (now("ax_actors", state="Running"), now("ax_actors", state="Suspended")) == (1, 1)
    assert (now("ax_leader"), now("ax_slots"), now("ax_oversubscription")) == (1, 1, 2)
    assert now("ax_slots_used") + now("ax_slots_frozen") == now("ax_worker_residents") == 1
    assert (now("ax_actors_by_tier"), now("ax_actors_by_tier", tier="stored")) == (2, 1)
    assert 0 < now("ax_worker_memory_bytes") < now("ax_worker_memory_capacity_bytes")
    for tier, count in {"new": 1, "cached": 1, "stored": 0}.items():
        labels = {"sandbox_class": "gvisor", "tier": tier}
        assert now("ax_wakes_total", **labels) == now("ax_wake_seconds_count", **labels) == count
        assert now("ax_wake_step_seconds_count", step="sandbox", **labels) == count
        assert now("ax_calls_total", tier=tier) == client.cluster().calls_by_tier[tier] == count
    assert 0 < now("ax_suspend_step_seconds_sum") < now("ax_suspend_seconds_sum") + 0.002
    assert now("ax_uploaded_bytes_total") == uploaded
    assert now("ax_grpc_calls_total", method="Control/GetActor", code="NOT_FOUND") == 1
    assert now("ax_grpc_calls_total", method="Control/CreateActor", code="OK") == 2
    assert "private" not in now.text and counter.actor.id not in now.text
    stored = sum(file.stat().st_size for file in (own.home / "store/packs").rglob("*") if file.is_file())
    eventually(lambda: Scrape(own)("ax_held_bytes") == pytest.approx(stored, rel=0.01))


def test_the_queue_the_frozen_tier_and_egress_are_measured(own, client):
    rig = Rig(client)
    with FakeProvider(key=KEY) as model, listening() as (listener, port), ThreadPoolExecutor() as threads:
        actor = rig.create(access={"models": rig.models(model, "anthropic"), "egress": [f"{HOST}:{port}"]})
        actor.exec(["sh", "-c", "curl -d {} $ANTHROPIC_BASE_URL/v1/messages; curl refused.test"])
        eventually(lambda: Scrape(own)("ax_slots_frozen") == 1)
        now = Scrape(own)
        assert now("ax_tokens_total", provider="anthropic") == 15 and now("ax_egress_refusals_total") >= 1

        holding = threads.submit(actor.exec, ["curl", f"{HOST}:{port}"])
        with accept(listener):
            waiting = threads.submit(client.create().exec, ["true"])
            eventually(lambda: Scrape(own)("ax_queue_oldest_seconds") > 0.5)
            assert (Scrape(own)("ax_queue_depth"), Scrape(own)("ax_held_connections")) == (1, 1)
        holding.result(), waiting.result()
    assert Scrape(own)("ax_queue_wait_seconds_sum") > now("ax_queue_wait_seconds_sum") + 0.5
    assert Scrape(own)("ax_evictions_total") > now("ax_evictions_total")


def test_a_broken_store_is_counted_and_logged(own, client):
    counter = Counter(client, "stuck")
    counter.visit()
    store, aside = own.home / "store", own.home / "aside"
    store.rename(aside)
    store.touch()
    try:
        waiting = Counter(client).actor

        def an_eviction_has_failed():
            with pytest.raises(substrate.Error):
                waiting.request("GET", "/", timeout=2)
            return Scrape(own)("ax_failed_evictions_total", cause="error")

        eventually(an_eviction_has_failed)
        assert Scrape(own)("ax_store_errors_total", operation="save") >= 1
    finally:
        store.unlink()
        aside.rename(store)

    def logged():
        lines = map(json.loads, (own.home / "logs/server.log").read_text().splitlines())
        return [(line.get("actor"), line.get("operation")) for line in lines]

    eventually(lambda: ("private-atespace/stuck", "suspend-failed") in logged())


def test_only_lost_work_counts_as_a_rollback(own, client):
    counter = Counter(client)
    counter.visit()
    counter.actor.rollback(counter.actor.checkpoint())
    counter.visit()
    assert Scrape(own)("ax_rollbacks_total") == 0
    os.kill(client.workers()[0].pid, signal.SIGKILL)
    eventually(lambda: Scrape(own)("ax_rollbacks_total") == 1)
    assert Scrape(own)("ax_lost_work_total", cause="platform") == 1


def test_the_port_serves_nothing_else(own):
    url = f"http://{own.addresses['metrics']}"
    assert httpx.get(f"{url}/", trust_env=False).status_code == 404
    assert httpx.post(f"{url}/metrics", trust_env=False).status_code == 404
    assert httpx.head(f"{url}/metrics?x=1", trust_env=False).status_code == 200
