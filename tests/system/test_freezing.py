"""A freeze stops a sandbox's programs, and they go on unharmed, however often that happens."""

import asyncio
from contextlib import contextmanager
from random import Random

import psutil

from substrate.worker.sandbox.gvisor.freezer import SETTLE_SECONDS, Freezer
from substrate.worker.sandbox.process_tree import ProcessTree
from tests.support.programs import eventually, start_python
from tests.support.runsc import sandbox_of


@contextmanager
def freezer_of(sandbox):
    freezer = Freezer(tree := ProcessTree(sandbox.pid))
    try:
        yield freezer
    finally:
        freezer.thaw()
        tree.forget()


async def test_a_program_is_stopped_and_outlives_many_freezes(cluster, client):
    def is_still():
        return all(each.status() != psutil.STATUS_RUNNING for each in sandbox.children(True))

    box = client.create()
    process = start_python(box, "print(flush=True)\nwhile True: pass")
    with freezer_of(sandbox := sandbox_of(cluster, box)) as freezer:
        for _ in range(10):
            freezer.freeze()
            await asyncio.to_thread(eventually, is_still)
            freezer.thaw()
            await asyncio.sleep(0.01)
    box.checkpoint()
    assert box.exec(["true"]).exit_code == 0 and process.read().exit_code is None


async def test_a_sandbox_outlives_freezes_that_meet_the_start_of_its_processes(cluster, client):
    box, random = client.create(), Random(0)
    script = "for i in $(seq 30); do sleep 100 > /dev/null 2>&1 & done"
    with freezer_of(sandbox_of(cluster, box)) as freezer:
        starting = asyncio.create_task(asyncio.to_thread(box.exec, ["sh", "-c", script]))
        while not starting.done():
            freezer.freeze()
            await asyncio.sleep(random.choice([0, 0.001, 1.5 * SETTLE_SECONDS]))
            freezer.thaw()
            await asyncio.sleep(random.uniform(0, 0.003))
    assert starting.result().exit_code == 0 and box.info().rollbacks == 0
