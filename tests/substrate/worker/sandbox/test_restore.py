"""A restore shows a program no more than SIGSTOP and SIGCONT would."""

import os
from contextlib import nullcontext, suppress
from itertools import islice
from pathlib import Path

import pytest

from substrate import SuspendFailed
from substrate.worker.sandbox.gvisor.kernel_image import CHUNKED, MALFORMED, KernelImage
from tests.support.programs import eventually
from tests.support.runsc import is_oldest_runsc

PRELUDE = """
import contextlib, ctypes, fcntl, os, select, socket, struct, sys, time
from concurrent.futures import ThreadPoolExecutor

def be_restored():
    print("ready", flush=True)
    sys.stdin.read()

def connected_pair():
    listener = socket.create_server(("127.0.0.1", 0))
    return socket.create_connection(listener.getsockname()), listener.accept()[0]

def fill(sender, size):
    sender.setblocking(False)
    sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sent = 0
    try:
        while True:
            sent += sender.send(bytes(size))
    except BlockingIOError:
        return sent
"""
# Idle interests stay linked to one another, so the deleted ones can still be reached from the live one.
DELETED_INTERESTS = """
poller = select.epoll()
kept, unregistered, closed = events = [os.eventfd(0) for _ in range(3)]
for event in events:
    poller.register(event, select.EPOLLIN)
    os.eventfd_write(event, 1)
    os.eventfd_read(event)
poller.poll(0)
poller.unregister(unregistered)
os.eventfd_write(unregistered, 1)
os.eventfd_write(closed, 1)
os.close(closed)
be_restored()
assert poller.poll(0) == []
os.eventfd_write(kept, 1)
assert poller.poll(0) == [(kept, select.EPOLLIN)]
"""
FULL_CONNECTION = """
sender, receiver = connected_pair()
left = fill(sender, 65536)
be_restored()
receiver.settimeout(30)
while left:
    assert (data := receiver.recv(4096))
    left -= len(data)
"""
# The receiver drops what it has no memory for, and is then emptied. Only the sender's timer can go on.
LOST_SEGMENTS = """
sender, receiver = connected_pair()
sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
for _ in range(3000):
    sender.send(bytes(20))
left = 60_000 - len(receiver.recv(60_000))
be_restored()
receiver.settimeout(30)
for _ in range(3):
    left -= len(receiver.recv(60_000)) if left else 0
"""
SOCKETS = """
listener = socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True)
unaccepted = [socket.create_connection((host, listener.getsockname()[1])) for host in ("127.0.0.1", "::1")]
closing, closed_on = connected_pair()
closing.sendall(b"last")
closing.shutdown(socket.SHUT_WR)
inbox, outbox = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
inbox.bind(("127.0.0.1", 0))
outbox.connect(inbox.getsockname())
outbox.send(b"before")
(left, right), (pipe_out, pipe_in) = socket.socketpair(), os.pipe()
socket.send_fds(left, [b"x"], [pipe_out])
os.close(pipe_out)
os.write(pipe_in, b"passed")
be_restored()
for caller in unaccepted:
    caller.sendall(b"hello")
    assert listener.accept()[0].recv(9) == b"hello"
assert (closed_on.recv(9), closed_on.recv(9)) == (b"last", b"")
outbox.send(b"after")
assert (inbox.recv(9), inbox.recv(9)) == (b"before", b"after")
assert os.read(socket.recv_fds(right, 1, 1)[1][0], 9) == b"passed"
"""
# Through ctypes, because Python would hide an EINTR.
BLOCKED_CALLS = """
libc, buffer = ctypes.CDLL(None), lambda: ctypes.create_string_buffer(256)
(pipe_out, pipe_in), (master, terminal), watcher = os.pipe(), os.openpty(), libc.inotify_init()
holder, contender, timer = open("/tmp/lock", "w"), open("/tmp/lock"), os.timerfd_create(time.CLOCK_MONOTONIC)
fcntl.flock(holder, fcntl.LOCK_EX)
libc.inotify_add_watch(watcher, b"/workspace", 0x100)
began = time.monotonic()
os.timerfd_settime(timer, initial=1)
calls = [
    (0, libc.nanosleep, struct.pack("qq", 1, 0), None),
    (0, libc.poll, None, 0, 1000),
    (8, libc.read, timer, buffer(), 8),
    (1, libc.read, pipe_out, buffer(), 9),
    (5, libc.read, terminal, buffer(), 9),
    (32, libc.read, watcher, buffer(), 256),
    (0, libc.flock, contender.fileno(), fcntl.LOCK_EX),
]
def finish(call):
    return call[1](*call[2:]), time.monotonic() - began
outcomes = ThreadPoolExecutor(len(calls)).map(finish, calls)
time.sleep(0.1)
be_restored()
os.write(pipe_in, b"x")
os.write(master, b"line\\n")
open("/workspace/new", "w")
holder.close()
results, seconds = zip(*outcomes)
assert list(results) == [call[0] for call in calls], results
assert min(seconds[:3]) > 0.99, seconds
"""
EMPTY_ATTRIBUTE = """
values = {"user.empty": b"", "user.binary": bytes([0, 0, 0, 1, 0, 0, 0, 0, 0])}
open("/tmp/file", "w")
for name, value in values.items():
    os.setxattr("/tmp/file", name, value)
be_restored()
assert {name: os.getxattr("/tmp/file", name) for name in values} == values
"""
MANY_FILES = """
paths = [f"{top}/{deep}/{name}" for top in ("/tmp", "/opt") for deep in ("a", "b/c") for name in range(600)]
for path in paths:
    os.makedirs(os.path.dirname(path), exist_ok=True)
files = [os.open(path, os.O_CREAT) for path in paths]
(sender, receiver), poller = connected_pair(), select.epoll()
poller.register(receiver, select.EPOLLIN)
be_restored()
assert [os.readlink(f"/proc/self/fd/{file}") for file in files] == paths
sender.send(b"x")
assert poller.poll(30) == [(receiver.fileno(), select.EPOLLIN)]
"""
ADDED_ADDRESS = """
request = struct.pack("BBBBIHH", socket.AF_INET6, 64, 0, 0, 1, 20, 2)
request += socket.inet_pton(socket.AF_INET6, "fd00::5")
netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
netlink.send(struct.pack("IHHII", 16 + len(request), 20, 0x605, 1, 0) + request)  # As `ip address add` does.
listener = socket.create_server(("fd00::5", 7000), family=socket.AF_INET6)
caller = socket.create_connection(("fd00::5", 7000))
be_restored()
"""
CLOSED_CONNECTION = """
closer, other = connected_pair()
address = closer.getsockname()
closer.close()
other.recv(1), other.close()
time.sleep(0.1)
be_restored()
for _ in range(200):  # For far less than the minute that TIME-WAIT lasts.
    with contextlib.suppress(OSError):
        socket.socket().bind(address)
        break
    time.sleep(0.1)
else:
    sys.exit("its port is still taken")
"""
PROGRAMS = {
    "a closed connection": CLOSED_CONNECTION,
    "an empty attribute": EMPTY_ATTRIBUTE,
    "deleted epoll interests": DELETED_INTERESTS,
    "a full connection": FULL_CONNECTION,
    "sockets": SOCKETS,
    "blocked calls": BLOCKED_CALLS,
}


def start(actor, program):
    process = actor.start(["python3", "-c", PRELUDE + program], stdin=True)
    eventually(lambda: (output := process.read()).stdout or output.stderr)
    return process


def finish(process):
    process.write(b"", close=True)
    done = process.wait(timeout=60)
    assert (done.exit_code, done.stderr.decode()) == (0, "")


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_goes_on_as_if_it_had_only_been_stopped(client, name):
    actor = client.create()
    process = start(actor, PROGRAMS[name])
    actor.suspend()
    finish(process)


def test_a_connection_that_lost_data_is_never_restored_without_its_timer(client):
    actor = client.create()
    process = start(actor, LOST_SEGMENTS)
    with suppress(SuspendFailed):  # It lasts until gVisor has sent everything again, which can take minutes.
        actor.suspend()
    finish(process)


def test_a_socket_on_an_added_address_never_crashes_a_restore(client):
    actor = client.create()
    process = start(actor, ADDED_ADDRESS)
    with pytest.raises(SuspendFailed, match="added address fd00::5") if is_oldest_runsc() else nullcontext():
        actor.suspend()
    finish(process)


def test_ended_processes_that_looked_at_proc_do_not_stay_in_the_image(client):
    plain, looked = client.create(), client.create()
    plain.exec(["sh", "-c", "for each in $(seq 150); do cat /etc/passwd; done"])
    looked.exec(["sh", "-c", "for each in $(seq 150); do cat /proc/self/stat; done"])
    for actor in (plain, looked):
        actor.suspend()
    assert looked.info().held_bytes < 1.1 * plain.info().held_bytes
    mount = looked.exec(["grep", " /proc ", "/proc/mounts"]).stdout.decode()
    assert f"dentry_cache_limit={16 if is_oldest_runsc() else 1000}" in mount


def sizes_of_second_objects(cache):
    for folder, _, _ in os.walk(cache):
        with suppress(OSError, *MALFORMED):  # Other tests' images come and go.
            image = KernelImage(Path(folder, "checkpoint.img").read_bytes())
            _, (_, second_at, _), (_, third_at, _) = islice(image.objects(), 3)
            yield third_at - second_at


def test_an_image_with_many_files_names_them_first_and_restores_again_and_again(cluster, client):
    actor = client.create()
    process = start(actor, MANY_FILES)
    for _ in range(2):
        actor.resume()
        actor.suspend()
    if is_oldest_runsc():  # Current releases need no such help.
        assert max(sizes_of_second_objects(cluster.home / "cache")) > 2400 * len(CHUNKED.numbers(1000, 0))
    finish(process)
