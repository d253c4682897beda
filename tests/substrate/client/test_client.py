import asyncio
import contextlib
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import substrate
from tests.support.programs import eventually

SERVER = """
import http.server, itertools
count = itertools.count(1)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_response(404 if self.path == "/missing" else 200)
        self.send_header("set-cookie", "session=private")
        self.end_headers()
        self.wfile.write(b"%d %s%s" % (next(count), body, self.headers.get("cookie", "").encode()))
print("serving", flush=True)
http.server.HTTPServer(("", 8080), Handler).serve_forever()
"""
COUNTER = {"command": ["python3", "-c", SERVER], "port": 8080}


@pytest.fixture
def box(client):
    with client.create() as actor:
        yield actor


def test_records(client, monkeypatch):
    monkeypatch.setattr("substrate.client.client.PAGE_SIZE", 2)
    client.create_template("t", memory="128Mi")
    made = [client.create(f"a{n}", template="t", labels={"odd": str(n % 2)}, ttl="1h") for n in range(5)]
    assert [template.name for template in client.templates()] == ["t"]
    assert set(client.actors()) == set(made)
    assert set(client.actors(labels={"odd": "1"})) == {made[1], made[3]}
    info = client.get("a0").info()
    assert (info.state, info.exit_code, info.spec.memory) == ("Suspended", None, 2**27)
    with pytest.raises(substrate.AlreadyExists):
        client.create("a0")
    with pytest.raises(substrate.InvalidArgument):
        client.delete_actors({})
    assert [client.delete_actors({"odd": odd}) for odd in "01"] == [3, 2]
    client.delete_template("t")
    assert client.actors() == client.templates() == []
    assert [worker.slots for worker in client.workers()] == [2, 2]


def test_a_wrong_token_is_refused(client):
    with pytest.raises(substrate.Unauthenticated):
        substrate.connect(client.endpoint.server, token="wrong")


def test_secrets(client):
    client.put_secret("s", {"key": "välue"})
    assert [(secret.name, secret.keys) for secret in client.secrets()] == [("s", ["key"])]
    with client.create(secret_env={"KEY": ("s", "key")}) as box:
        assert box.exec(["printenv", "KEY"]).stdout.decode() == "välue\n"
    client.delete_secret("s")
    assert client.secrets() == []


def test_a_handle_never_reaches_a_later_actor_of_its_name(client):
    with client.create("same", **COUNTER) as old:
        pass
    with client.create("same", **COUNTER) as new:
        for call in (old.info, old.delete, lambda: old.request("POST"), lambda: old.exec(["true"])):
            with pytest.raises(substrate.NotFound):
                call()
        assert new.info().state == "Suspended"


def test_requests_keep_state_over_a_suspend(client):
    with client.create(**COUNTER) as actor:
        assert actor.request("POST", "/", content=b"a").text == "1 a"
        assert actor.suspend().state == "Suspended"
        assert b"serving" in actor.logs()
        other = client.workers()[1].name
        assert actor.resume(worker=other).worker == other
        reply = actor.request("POST", "/missing")
        assert (reply.status_code, reply.text, reply.headers["ate-rollbacks"]) == (404, "2 ", "0")
        with actor.stream("POST", "/", content=b"b") as reply:
            assert list(reply.iter_lines()) == ["3 b"]
        assert {"created", "woke", "suspended"} <= {event.kind for event in actor.events()}
        with pytest.raises(substrate.InvalidArgument):
            actor.request("GET", "no-slash")


def test_exec(box):
    script = 'pwd; echo "$A"; cat; echo oops >&2; exit 3'
    done = box.exec(["sh", "-c", script], cwd="/tmp", env={"A": "$b c"}, stdin=b"in")
    assert done == substrate.ExecResult(3, b"/tmp\n$b c\nin", b"oops\n")
    assert box.exec(["no-such-program"]).exit_code == 127

    data, heard = os.urandom(5 * 2**20), []
    done = box.exec(["cat"], stdin=io.BytesIO(data), on_stdout=heard.append, max_output=10)
    assert (done.stdout, done.truncated, b"".join(heard) == data) == (data[:10], True, True)
    assert box.exec(["true"], stdin=data).exit_code == 0

    done = box.exec(["sh", "-c", "echo early; sleep 60 & wait"], timeout=3)
    assert (done.timed_out, done.stdout) == (True, b"early\n")
    eventually(lambda: box.exec(["pgrep", "sleep"]).exit_code == 1, 30)

    with ThreadPoolExecutor(8) as pool:
        echoed = pool.map(lambda n: int(box.exec(["echo", str(n)]).stdout), range(16))
    assert list(echoed) == list(range(16))


class Failing(io.RawIOBase):
    reads = 0

    def read(self, size):
        self.reads += 1
        if self.reads > 3:
            raise OSError("the disk failed")
        return b"part"


def test_input_that_fails_is_not_taken_for_its_end(box):
    box.write_file("kept", "old")
    with pytest.raises(OSError, match="the disk failed"):
        box.write_file("kept", Failing())
    with pytest.raises(OSError, match="the disk failed"):
        box.exec(["sh", "-c", "cat && echo new >kept"], stdin=Failing())
    assert box.read_file("kept") == b"old"


def test_background_process(client, box):
    process = box.start(["sh", "-c", "echo one; cat"], stdin=True)
    with pytest.raises(substrate.Timeout):
        process.wait(0.5)
    eventually(lambda: process.read().stdout)
    first = process.read()
    assert (first.stdout, first.exit_code) == (b"one\n", None)
    box.suspend()
    again = client.get(box.name).process(process.id)
    again.write("two", close=True)
    assert again.wait().stdout == b"one\ntwo"
    assert again.read(first.stdout_offset).stdout == b"two"


def test_a_signal_reaches_a_process_that_has_only_just_started(box):
    for _ in range(40):
        sleeper = box.start(["sleep", "10"])
        sleeper.signal()
        assert sleeper.wait().exit_code == 128 + signal.SIGTERM


def test_files_and_folders(box, tmp_path):
    data = os.urandom(20 * 2**20)
    source = tmp_path / "source"
    (source / "sub/empty").mkdir(parents=True)
    (source / "sub/big").write_bytes(data)
    (source / "run").write_text("#!/bin/sh\necho ran")
    (source / "run").chmod(0o755)
    (source / "hard").hardlink_to(source / "run")
    (source / "link").symlink_to("sub/big")
    odd = os.fsdecode(b"caf\xe9 " + b"x" * 150)
    (source / odd).write_text("odd")
    box.upload(source, "/workspace/copy")
    box.upload(source / "run", "/tmp/")
    assert box.exec(["sh", "-c", "copy/run; /tmp/run; ln -s /etc copy/outside"]).stdout == b"ran\nran\n"

    back = tmp_path / "back"
    for _ in range(2):
        with pytest.warns(UserWarning, match="copy/outside"):
            box.download("copy", back)
    assert sorted(os.listdir(back)) == sorted(os.listdir(source))
    assert (back / "link").is_symlink() and (back / "link").read_bytes() == data
    assert (back / "sub/empty").is_dir() and os.access(back / "hard", os.X_OK)
    assert (back / odd).read_text() == "odd"

    box.write_file("empty", b"")
    box.download("empty", tmp_path)
    assert (tmp_path / "empty").read_bytes() == box.read_file("empty") == b""
    with pytest.raises(substrate.NotFound):
        box.download("missing", tmp_path / "missing")
    assert not (tmp_path / "missing").exists()


def test_checkpoint_rollback_and_fork(box):
    box.write_file("state", "one")
    mark = box.checkpoint()
    box.write_file("state", "two")
    with box.fork(1)[0] as child:
        box.rollback(mark)
        assert (box.read_file("state"), child.read_file("state")) == (b"one", b"two")


def test_each_handle_hears_of_lost_state_once(client):
    with client.create(**COUNTER, memory="128Mi") as actor:
        assert actor.request("POST").text == "1 "
        actor.suspend()
        assert actor.request("POST").text == "2 "
        by_http, by_grpc = client.get(actor.name), pickle.loads(pickle.dumps(actor))
        by_suspend = client.get(actor.name)
        with pytest.raises(substrate.Error):
            client.get(actor.name).exec(["python3", "-c", "import time; x = b'x' * 2**29; time.sleep(20)"])
        deadline = time.monotonic() + 20
        while not actor.info().rollbacks and time.monotonic() < deadline:
            time.sleep(0.1)
        with pytest.raises(substrate.RolledBack):
            by_http.request("POST")
        assert by_http.request("POST").text == "2 "
        for handle in (by_grpc, actor):
            with pytest.raises(substrate.RolledBack):
                handle.write_file("refused", "")
            assert handle.exec(["test", "-e", "refused"]).exit_code == 1
        assert client.get(actor.name).request("POST").text == "3 "
        with pytest.raises(substrate.RolledBack):
            by_suspend.suspend()
        assert by_suspend.resume().rollbacks == 1


def test_a_pickled_handle_works_elsewhere_and_ignores_proxies(client):
    script = """
import pickle, sys
actor = pickle.load(sys.stdin.buffer)
print(actor.info().name, actor.request("POST").text)
"""
    with client.create("sent", **COUNTER) as actor, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        environ = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        environ |= dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], proxy)
        output = subprocess.check_output(
            [sys.executable, "-c", script], input=pickle.dumps(actor), env=environ
        )
    assert output == b"sent 1 \n"


def test_map(client, box):
    box.write_file("base", "10")
    running, peak = set(), 0

    def episode(child, item):
        nonlocal peak
        running.add(item)
        peak = max(peak, len(running))
        try:
            if item == 3:
                child.delete()
            return int(child.read_file("base")) // item
        finally:
            running.remove(item)

    outcomes = {outcome.item: outcome for outcome in box.map(episode, range(4), concurrency=2)}
    assert (outcomes[1].value, outcomes[2].value, peak) == (10, 5, 2)
    assert isinstance(outcomes[0].error, ZeroDivisionError) and not outcomes[0].platform_fault
    assert outcomes[3].platform_fault
    with pytest.raises(substrate.NotFound):
        _ = outcomes[3].value
    assert client.actors() == [box]

    for _ in box.map(lambda child, item: time.sleep(item), [0, *[1] * 20], concurrency=2):
        break
    assert client.actors() == [box]


@pytest.mark.parametrize("where", ["waiting", "loop body"])
def test_ctrl_c_during_map_leaves_nothing(client, box, where):
    script = """
import pickle, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
box, where = pickle.load(sys.stdin.buffer)
outcomes = box.map(lambda child, item: time.sleep(item), [0, 100, 100, 100], concurrency=2)
for outcome in outcomes:
    print(flush=True)
    time.sleep(100 if where == "loop body" else 0)
"""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        try:
            process.stdin.write(pickle.dumps((box, where)))
            process.stdin.flush()
            process.stdout.readline()
            assert len(client.actors()) == 4
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=20)[1].endswith(b"KeyboardInterrupt\n")
        finally:
            process.kill()
    assert client.actors() == [box]


async def test_the_blocking_client_needs_no_thread_and_works_under_an_event_loop(client, box):
    before = set(threading.enumerate())
    assert client.get(box.name).info().name == box.name
    assert set(threading.enumerate()) <= before
    assert box.shell().run("echo hi").stdout == b"hi\n"


@pytest.fixture
async def aio_client(client):
    endpoint = client.endpoint
    async with substrate.aio.connect(
        endpoint.server, token=endpoint.token, atespace=client.atespace
    ) as entered:
        yield entered


async def test_asyncio(aio_client, tmp_path):
    data = os.urandom(5 * 2**20)
    async with await aio_client.create(**COUNTER) as box:
        replies = await asyncio.gather(*(box.request("POST") for _ in range(4)))
        assert sorted(int(reply.text) for reply in replies) == [1, 2, 3, 4]
        async with box.stream("POST") as reply:
            assert [line async for line in reply.aiter_lines()] == ["5 "]
        assert (await box.exec(["cat"], stdin=data)).stdout == data
        assert (await box.exec(["true"], stdin=data * 4)).exit_code == 0
        await box.write_file("folder/file", data)
        await box.download("folder", tmp_path / "folder")
        assert (tmp_path / "folder/file").read_bytes() == data
        with pytest.raises(substrate.NotFound):
            await box.download("missing", tmp_path)
        with pytest.raises(OSError, match="the disk failed"):
            await box.write_file("file", Failing())
        await box.shell().run("A=kept")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(box.shell().run("sleep 60"), 0.5)
        assert (await pickle.loads(pickle.dumps(box)).shell().run("echo $A")).stdout == b"kept\n"
    for _ in range(10):
        with pytest.raises(substrate.NotFound):
            await box.write_file("file", data)
        with pytest.raises(substrate.NotFound):
            await box.exec(["cat"], stdin=data)


async def test_asyncio_map(aio_client):
    async def episode(child, item):
        await asyncio.sleep(item)
        return child.name

    async with await aio_client.create() as box:
        assert len({outcome.value async for outcome in box.map(episode, [0, 0, 0])}) == 3
        async with contextlib.aclosing(box.map(episode, [60, 0, 60])) as outcomes:
            assert (await anext(outcomes)).index == 1
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(box.map(episode, [60, 60])), 0.01)
        assert await aio_client.actors() == [box]


def test_the_process_that_finished_last_is_not_the_first_forgotten(box):
    build = box.start(["cat"], stdin=True)
    for _ in range(65):
        box.start(["true"]).wait()
    build.write("built", close=True)
    build.wait()
    box.start(["true"])
    assert build.wait().stdout == b"built"


def test_a_folder_with_a_link_out_of_it_can_be_uploaded_twice(box, tmp_path):
    (tmp_path / "python").symlink_to("/usr/bin/python3")
    for word in ("one", "two"):
        (tmp_path / "word").write_text(word)
        box.upload(tmp_path, "project")
        assert box.exec(["project/python", "-c", "print(open('project/word').read())"]).stdout.split() == [
            word.encode()
        ]


def test_a_map_in_a_variable_ends_with_its_loop_and_a_missing_file_is_no_platform_fault(client, box):
    outcomes = box.map(lambda child, _: child.read_file("never-written"), range(50), concurrency=1)
    for outcome in outcomes:
        assert isinstance(outcome.error, substrate.Missing) and not outcome.platform_fault
        break
    assert client.actors() == [box]


def test_forks_expire_at_their_own_time_to_live(client, box):
    box.fork(2, ttl=0.5)
    eventually(lambda: client.actors() == [box])


def test_time_in_the_queue_counts_against_no_time_out(client, box):
    shell = box.shell()
    shell.run("true")
    box.suspend()
    holders = [client.create() for _ in range(sum(worker.slots for worker in client.workers()))]
    with ThreadPoolExecutor(len(holders) + 2) as threads:
        started = threading.Semaphore(0)
        for holder in holders:
            threads.submit(
                holder.exec, ["sh", "-c", "echo; sleep 100"], on_stdout=lambda _: started.release()
            )
            assert started.acquire(timeout=60)
        calls = [threads.submit(box.exec, ["true"], timeout=4), threads.submit(shell.run, "true", 4)]
        time.sleep(5)
        assert not any(call.done() for call in calls)
        for holder in holders:
            holder.delete()
        assert [call.result().exit_code for call in calls] == [0, 0]
