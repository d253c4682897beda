import asyncio
from types import SimpleNamespace

from scheduler import Reason
from substrate.worker.capture import Capture
from substrate.worker.guest_channel import Status
from substrate.worker.lifecycle import BeginCapture, FinishCapture


async def test_a_save_of_files_freezes_the_sandbox_and_then_waits_for_the_workers_own_changes():
    steps, status = [], Status(False)

    async def record(step="quiesced"):
        await asyncio.sleep(0)
        steps.append(step)

    sandbox = SimpleNamespace(quiesce_files=record)
    channel = SimpleNamespace(ask=lambda *_: asyncio.sleep(0, status))
    capture = Capture(Reason.FILES, sandbox, channel, None, None, None, None, record, None)
    assert await capture.run() == (status, None)
    assert steps == [BeginCapture(), FinishCapture(hold=True, files_only=True), "quiesced"]
