"""Uses what every supported version of the package has, asynchronously and not. Prints the version."""

import asyncio
import importlib.metadata
import tempfile
import urllib.request
from pathlib import Path

from e2b import (
    AsyncSandbox,
    CommandExitException,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxQuery,
    Template,
    TimeoutException,
)


async def raises(kind, work):
    try:
        await work
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


async def tour():
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    box = await AsyncSandbox.create(metadata={"a": "b c"}, envs={"A": "1"}, lifecycle=lifecycle)
    assert (await box.commands.run("echo $A $(id -un)")).stdout == "1 user\n"
    assert (await raises(CommandExitException, box.commands.run("exit 4"))).exit_code == 4
    await raises(TimeoutException, box.commands.run("sleep 100", timeout=0.3))

    events = asyncio.Queue()
    watch = await box.files.watch_dir(".", events.put_nowait)
    await box.files.write("file", b"x" * (2 << 20))
    assert (await events.get()).name == "file"
    await watch.stop()
    assert [(each.name, each.size) for each in await box.files.list(".") if each.name == "file"] == [
        ("file", 2 << 20)
    ]
    await raises(NotFoundException, box.files.read("absent"))

    seen = []
    terminal = await box.pty.create(PtySize(rows=21, cols=71), seen.append)
    await box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    await terminal.wait()
    assert b"21 71" in b"".join(seen)

    cat = await box.commands.run("cat", background=True, stdin=True, timeout=0)
    await cat.disconnect()
    await box.pause()
    (listed,) = await AsyncSandbox.list(SandboxQuery(metadata={"a": "b c"})).next_items()
    assert (listed.sandbox_id, listed.state.value) == (box.sandbox_id, "paused")
    box = await AsyncSandbox.connect(box.sandbox_id)
    again = await box.commands.connect(cat.pid)
    await box.commands.send_stdin(cat.pid, "kept")
    await box.commands.close_stdin(cat.pid)
    assert (await again.wait()).stdout == "kept"
    await box.set_timeout(600)
    assert (await box.get_metrics())[0].mem_used > 0
    snapshot = await box.create_snapshot()
    assert await box.kill()
    await raises(TimeoutException, box.commands.run("true"))
    assert not await box.is_running()
    return snapshot.snapshot_id


snapshot = asyncio.run(tour())
with Sandbox.create(snapshot, allow_internet_access=False) as clone:
    watcher = clone.files.watch_dir(".")
    clone.files.write("second", clone.commands.run("wc -c <file").stdout)
    assert watcher.get_new_events()[0].name == "second"
    assert urllib.request.urlopen(clone.download_url("second")).read() == b"2097152\n"
    assert clone.commands.run("sleep 100", background=True).kill()
    assert clone.get_info().template_id == snapshot
assert Sandbox.delete_snapshot(snapshot)

with tempfile.TemporaryDirectory() as context:
    Path(context, "page").write_text("copied")
    dockerfile = "FROM ax.internal/base\nWORKDIR /srv\nCOPY page .\nRUN cat page page > twice"
    built = Template.build(Template(file_context_path=context).from_dockerfile(dockerfile), "site:v1")
assert Template.exists("site") and Template.get_tags("site")[0].build_id == built.build_id
with Sandbox.create("site:v1") as site:
    assert site.commands.run("cat twice").stdout == "copiedcopied"
print(importlib.metadata.version("e2b"))
