import asyncio
from collections import Counter

import pytest

from substrate.worker import lifecycle
from tests.scheduler.simulation.load import Load
from tests.scheduler.simulation.proxies import WithProxies
from tests.scheduler.simulation.quotas import WithQuotas
from tests.scheduler.simulation.run import Simulation, simulate
from tests.scheduler.simulation.sabotage import PROXY_SABOTAGE, SABOTAGE, unpaced

DEPOSED_DURING_A_SAVE = 1976
COVERED = (
    *(("hold_connection", outcome) for outcome in ("moved", "across terms")),
    *(("call_model", outcome) for outcome in ("ok", "OverBudget")),
    *((action, "ok") for action in ("revoke_token", "edit")),
)


@pytest.mark.parametrize("seed", [*range(6), DEPOSED_DURING_A_SAVE])
def test_the_invariants_hold_under_faults(seed):
    simulation = simulate(seed)
    assert simulation.world.violations == [], f"replay with --first {seed} --seeds 1 --story"
    assert simulation.outcomes["request", "ok"] > 10


@pytest.mark.parametrize("seed", range(4))
def test_quotas_hold_under_faults_and_strand_nobody(seed):
    simulation = simulate(seed, WithQuotas)
    assert simulation.world.violations == [], f"replay with --quotas --first {seed} --seeds 1 --story"
    assert any(event.detail == "quota" for event in simulation.world.events)


def test_connections_edits_and_budgets_hold_across_proxies():
    outcomes = Counter()
    for seed in range(100):
        simulation = simulate(seed, WithProxies)
        assert simulation.world.violations == [], f"replay with --proxies --first {seed} --seeds 1 --story"
        outcomes += simulation.outcomes
        if all(outcomes[each] for each in COVERED):
            return
    pytest.fail(f"never seen: {[each for each in COVERED if not outcomes[each]]}")


def test_heavy_load_costs_no_lease_and_no_state():
    assert simulate(0, Load).world.violations == []


def test_the_model_of_cpu_shows_an_unpaced_cluster_collapse():
    with unpaced():
        world = simulate(0, Load).world
    assert world.machine.longest_run_queue > 500
    assert any("leases were lost" in violation for violation in world.violations)


def test_the_workers_table_takes_every_kind_of_step():
    kinds = {kind.__name__ for _, kind in lifecycle.RULES}
    for seed in range(100):
        if not (kinds := kinds - simulate(seed).world.steps.keys()):
            return
    pytest.fail(f"never taken: {sorted(kinds)}")


def test_a_seed_replays_exactly():
    assert simulate(7).story == simulate(7).story


class CutOffLeaders(Simulation):
    def choose_faults(self):
        return [self.cut_off_leader]


@pytest.mark.parametrize("bug", SABOTAGE)
def test_a_deliberate_bug_is_caught(bug):
    scenario = CutOffLeaders if bug == "no_leader_fence" else Simulation  # Few seeds have such a fault.
    with SABOTAGE[bug]():
        assert any(simulate(seed, scenario).world.violations for seed in range(100))


class CutOffProxies(WithProxies):
    """Only the faults that show these bugs, and no time spent once one has shown."""

    def choose_faults(self):
        return [self.cut_off_proxy, self.cut_off_proxy, self.stop_leader]

    async def play(self):
        playing = asyncio.create_task(super().play())
        while not (playing.done() or self.world.violations):
            await asyncio.sleep(1)


@pytest.mark.parametrize("bug", PROXY_SABOTAGE)
def test_a_deliberate_bug_in_the_proxies_is_caught(bug):
    with PROXY_SABOTAGE[bug]():
        assert any(simulate(seed, CutOffProxies).world.violations for seed in range(100))
