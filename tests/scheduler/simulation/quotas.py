"""The simulation with quotas: atespace "a" keeps one quota throughout, and that of "b" keeps changing."""

import asyncio

from scheduler import Quota, State
from tests.scheduler.fakes.world import MIB
from tests.scheduler.simulation.run import Simulation


class WithQuotas(Simulation):
    def __init__(self, seed):
        super().__init__(seed)
        self.quotas["a"] = Quota(running=1 + seed % 2, actors=6)
        check = self.world.records.on_change
        self.world.records.on_change = lambda *change: (check(*change), self.check_write(*change[1:]))

    def check_write(self, before, after):
        if not after or after.atespace != "a":
            return
        others = [a for a in self.world.records.actors.values() if a.atespace == "a" and a.id != after.id]
        if before is None:
            self.world.require(len(others) < 6, f"{after} was created past its quota")
        elif after.state is State.RESUMING and before.state is State.SUSPENDED:
            alive = {worker.id for worker in self.world.scheduler.worker_infos()}
            residents = sum(other.worker in alive for other in others)
            self.world.require(residents < self.quotas["a"].running, f"{after} was woken past its quota")

    async def misbehave(self):
        await asyncio.gather(super().misbehave(), self.change_quotas())

    async def change_quotas(self):
        choose = self.random.choice
        while True:
            await asyncio.sleep(self.random.expovariate(0.3))
            quota = Quota(
                choose([None, 0, 2]), choose([None, 0, 25 * MIB]), choose([None, 4]), choose([None, 1])
            )
            self.set_quota("b", choose([quota, quota, None]))

    def set_quota(self, atespace, quota):
        self.quotas[atespace] = quota
        for scheduler in self.schedulers:
            if scheduler.term:
                scheduler.set_quota(atespace, quota)

    async def account(self):
        scheduler = self.world.scheduler
        self.set_quota("b", Quota(running=2, memory=25 * MIB))
        await super().account()
        for atespace in "ab":
            use = await scheduler.quota_use(atespace)
            self.world.require(use == (Quota(0, 0, 0, 0), 0), f"the empty atespace {atespace} uses {use}")
