"""The simulation with two proxies, which hold connections, spend one budget, and know tokens and records."""

import asyncio
import contextlib

from redis.exceptions import RedisError

from scheduler import SchedulerError, State
from substrate import errors
from substrate.proxy.outbound.budgets import Budget, Request
from tests.scheduler.fakes.clock import now
from tests.scheduler.simulation.processes import PeeredWorld, Proxy
from tests.scheduler.simulation.run import Simulation

BUDGET = Budget("a/account", 1000)  # Most seeds use it up.
FAILURES = (errors.Error, SchedulerError, RedisError)
PATIENCE = 120  # Far past the end of every fault.


class WithProxies(Simulation):
    world_class = PeeredWorld

    def __init__(self, seed):
        super().__init__(seed)
        self.world.on_number = self.take_number
        self.proxies, self.under_way = {}, {}
        self.taken = set()
        self.revoked, self.edited = [], {}  # Secrets; and by actor, the revision of its last edit.
        self.calls = []  # Each with its proxy, and the tokens that the provider counted.

    async def lead(self, scheduler):
        term = self.world.terms[scheduler]
        with contextlib.suppress(*FAILURES, OSError):
            await term.process.run(term.run())

    async def supervise_proxy(self, name):
        while True:
            proxy = self.proxies[name] = Proxy(self.world, name)
            with contextlib.suppress(RedisError):
                await proxy.process.run(proxy.start())
            while proxy.serves:
                await asyncio.sleep(0.2)
            await asyncio.sleep(self.random.uniform(0.1, 1))

    def serving_proxies(self):
        return [proxy for proxy in self.proxies.values() if proxy.serves]

    # Users

    async def use_proxies(self):
        actions = {self.hold_connection: 6, self.call_model: 4, self.revoke_token: 1, self.edit: 1}
        while True:
            await asyncio.sleep(self.random.expovariate(3))
            if (ids := list(self.world.records.actors)) and (proxies := self.serving_proxies()):
                action, proxy = (
                    self.random.choices(list(actions), list(actions.values()))[0],
                    self.random.choice(proxies),
                )
                self.under_way[proxy.process.run(self.act(action, proxy, self.random.choice(ids)))] = proxy

    async def act(self, action, proxy, id):
        try:
            outcome = await action(proxy, id) or "ok"
        except FAILURES as error:
            outcome = type(error).__name__
        self.outcomes[action.__name__, outcome] += 1
        self.tell(f"{action.__name__} {id} by {proxy.peer.name}: {outcome}")

    async def hold_connection(self, proxy, id):
        """It ends only with its proxy or its sandbox, whatever moves, and whoever leads."""
        began = now()
        async with proxy.peer.scheduler.acquire(id) as grant:
            session = await proxy.peer.attachments.session(grant.activation_id, grant.incarnation)
            stream = session.open({"op": "connect"})
        epochs, term = set(), self.world.records.term.number
        # The leader cannot tell a worker to wait for a proxy whose interest it has not heard of.
        is_unheard = any(each.process.cut_until > began for each in (proxy, *self.world.terms.values()))
        try:
            for _ in range(4):
                epochs.add(await self.exchange(stream, id, grant))
                await asyncio.sleep(self.random.choice([0, 0.05, 1, 4]))
        except errors.Error as error:
            self.world.require(
                is_unheard or self.may_be_reset(proxy, id, grant, began),
                f"a connection to {id} was reset: {error}",
            )
            raise
        finally:
            stream.reset("")
        self.outcomes["hold_connection", "across terms"] += term != self.world.records.term.number
        return "moved" if len(epochs) > 1 else "ok"

    async def exchange(self, stream, id, grant):
        actor, value = self.world.records.actors.get(id), next(self.numbers)
        await stream.write(b"%d" % value)
        answered, epoch, rollbacks = map(int, (await stream.read()).split())
        self.world.require(answered == value, f"{id} answered {value} with {answered}")
        self.world.require(rollbacks == grant.rollbacks, f"a connection to {id} outlived a rollback")
        if actor and actor.state is State.RUNNING:
            self.world.require(epoch >= actor.epoch, f"a stale copy of {id} replied")
        return epoch

    def take_number(self, box, rollbacks, value):
        self.world.require(value not in self.taken, f"the request {value} was carried out twice")
        self.taken.add(value)
        self.compare(box.id.actor, box.history, rollbacks)
        box.write(value)
        self.known[box.id.actor].seen = box.history

    def may_be_reset(self, proxy, id, grant, began):
        actor = self.world.records.actors.get(id)
        if not actor or actor.state is State.DELETING or actor.incarnation > grant.incarnation:
            return True
        return not proxy.serves or self.world.lost_at.get(id, -1) >= began

    async def call_model(self, proxy, _):
        async with proxy.ledger.reserve("caller", [BUDGET], Request("m", 3, 5, 60)) as reservation:
            if not proxy.serves:
                raise errors.Unavailable("its proxy was killed")
            self.calls.append((proxy, used := self.random.randint(1, reservation.tokens)))
            self.world.require(
                self.used() <= BUDGET.limit, f"{self.used()} tokens were used, past the budget"
            )
            await asyncio.sleep(self.random.choice([0.1, 2, 8]))
            proxy.ledger.charge(reservation, 0, used)
        await proxy.ledger.save()

    def used(self, *, by_survivors=False):
        return sum(tokens for proxy, tokens in self.calls if proxy.serves or not by_survivors)

    def leading_term(self):
        if not (terms := [term for term in map(self.world.terms.get, self.servers) if term.serves]):
            raise errors.Unavailable("there is no leader")
        return self.random.choice(terms)

    async def revoke_token(self, *_):
        name = f"t{next(self.numbers)}"
        secret = (await self.leading_term().tokens.create("a", name, [])).secret
        await asyncio.sleep(self.random.choice([0, 1, 3]))
        await self.leading_term().tokens.revoke("a", name)
        self.revoked.append(secret)
        self.check_edits()

    async def edit(self, _, id):
        term = self.leading_term()
        actor = await term.scheduler.update(id, labels={"edit": str(next(self.numbers))})
        await term.hub.sync(id, even_unlinked=True)
        self.edited[id] = max(actor.revision, self.edited.get(id, 0))
        self.check_edits()

    def check_edits(self):
        """What has returned holds on every proxy that is not cut off."""
        for proxy in self.serving_proxies():
            for secret in self.revoked:
                with contextlib.suppress(errors.Unauthenticated, errors.Unavailable):
                    proxy.guard.identify(secret)
                    self.world.require(False, f"{proxy.peer.name} accepts a revoked token")
            for id, revision in () if proxy.peer.leader.is_cut_off else self.edited.items():
                copy = proxy.peer.scheduler._records.peek(id)
                self.world.require(
                    not copy or copy.revision >= revision,
                    f"{proxy.peer.name} trusts {id}'s record before an edit",
                )

    async def keep_checking_edits(self):
        while True:
            await asyncio.sleep(self.random.expovariate(10))
            self.check_edits()

    # Faults

    def choose_faults(self):
        own = [self.kill_proxy, self.cut_off_proxy, self.sever_leader, self.stop_leader]
        return [*self.random.sample(own, self.random.randint(1, 4)), *super().choose_faults()[:4]]

    def kill_proxy(self, *_):
        for proxy in self.random.sample(proxies := self.serving_proxies(), min(len(proxies), 1)):
            self.world.spawn(proxy.kill())

    def cut_off_proxy(self, _, until):
        """From the leader and the workers, and often from Redis too."""
        for proxy in self.random.sample(proxies := self.serving_proxies(), min(len(proxies), 1)):
            proxy.process.cut_until = max(until, proxy.process.cut_until)
            if self.random.random() < 0.5:
                proxy.redis.records.cut_until = until

    def sever_leader(self, _, until):
        """From the proxies alone. It keeps its lease."""
        for term in map(self.world.terms.get, self.servers):
            term.process.cut_until = max(until, term.process.cut_until)

    # The whole

    def storm(self):
        return [*super().storm(), self.use_proxies(), self.keep_checking_edits()]

    def run(self):
        with self.world.patches():
            super().run()

    async def play(self):
        self.world.take_over_loop()
        for name in ("p0", "p1"):
            self.world.spawn(self.supervise_proxy(name))
        await super().play()

    async def account(self):
        world = self.world
        for actor in list(world.records.actors.values()):  # A suspend overrules the data that came before it.
            if actor.explicitly_suspended and actor.spec != b"broken":
                await world.scheduler.resume(actor.id)
        ours = [task for task, proxy in self.under_way.items() if proxy.serves]
        done, stuck = await asyncio.wait(ours, timeout=PATIENCE) if ours else ((), ())
        for task in done:
            task.result()
        world.require(not stuck, f"{len(stuck)} connections or calls were neither answered nor ended")
        await asyncio.sleep(3)
        self.check_edits()
        usage = world.keys.usage
        charged = usage.records["caller"].completion_tokens if "caller" in usage.records else 0
        least, most = self.used(by_survivors=True), self.used()
        world.require(least <= charged <= most, f"{charged} tokens were charged, not {least} to {most}")
        world.require(usage.spent.get(BUDGET.account, 0) >= most, "the budget was charged less than was used")
        world.require(not usage.calls, f"{len(usage.calls)} reservations are left")
        await super().account()
