"""What peers and the ledger keep in Redis beside the scheduler's records, behind the same bad connection."""

from collections import defaultdict
from copy import deepcopy

from redis.exceptions import ConnectionError

from scheduler import Unavailable
from substrate.proxy.outbound.usage_store import Batch
from tests.scheduler.fakes.records import Connection


class MemoryKeys:
    def __init__(self):
        self.strings, self.sets, self.hashes = {}, defaultdict(set), defaultdict(dict)
        self.usage, self.usage_writer = Batch(), None

    async def get(self, key):
        return self.strings.get(key)

    async def set(self, key, value):
        self.strings[key] = value.encode()

    async def sadd(self, key, name):
        self.sets[key].add(name.encode())

    async def srem(self, key, *names):
        self.sets[key] -= {name.encode() for name in names}

    async def smembers(self, key):
        return set(self.sets[key])

    async def hget(self, key, field):
        return self.hashes[key].get(field)

    async def hgetall(self, key):
        return dict(self.hashes[key])

    async def change_table(self, key, command, field, value=None):
        table = self.hashes[key]
        if command == "HDEL":
            return table.pop(field, None) is not None
        return table.setdefault(field, value) is value

    async def take_over_usage(self, writer):
        self.usage_writer = writer
        return await self.read_usage()

    async def read_usage(self):
        return deepcopy(self.usage)

    async def write_usage(self, writer, batch):
        if is_writer := writer is self.usage_writer:
            self.usage = self.usage.then(batch)
            for table in (self.usage.records, self.usage.calls, self.usage.reports):
                for key in [key for key, value in table.items() if value is None]:
                    del table[key]
        return is_writer


class FakeRedis:
    """One process's client. It is cut whenever `records` is."""

    def __init__(self, world, records=None):
        self.records, self._keys = records or Connection(world), world.keys

    def __getattr__(self, name):
        async def call(*args):
            try:
                return await self.records.call(getattr(self._keys, name), *args)
            except Unavailable as error:
                raise ConnectionError(str(error)) from None

        return call

    def register_script(self, source):
        """That of `Table`. No other is run."""
        return lambda keys, words: self.change_table(keys[0], *words)

    async def hscan_iter(self, key, *_):
        for field, value in (await self.hgetall(key)).items():
            yield field.encode(), value


class FakeUsageStore:
    """A `UsageStore`."""

    indexed = True

    def __init__(self, redis):
        self._redis, self.reports = redis, {}

    async def take_over(self):
        stored = await self._redis.take_over_usage(self)
        self.reports = stored.reports
        return stored.calls

    async def records(self, actors):
        return list(map((await self._redis.read_usage()).records.get, actors))

    async def spent(self, account):
        return (await self._redis.read_usage()).spent.get(account, 0)

    async def write(self, batch):
        return await self._redis.write_usage(self, deepcopy(batch))
