"""Debian's `apt-get`, `sudo` and PostgreSQL in a sandbox, and what a large install adds to a save and a wake.

Run it as root, and as a user who has subordinate ids.
"""

from __future__ import annotations

from functools import partial
from statistics import median

from bench import debian
from bench.file_server import file_server
from bench.harness import Bench, timed
from bench.registry import build_image
from substrate.client.blocking import Actor, Client

INSTALL = """
apt-get -qq update
DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends install sudo postgresql
useradd -m dev; useradd other; echo 'dev ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/dev
"""
START = "sudo service postgresql start; sudo -u postgres psql -c 'create table t as select 42'"
MEMORY = "256Mi"


def run(bench: Bench) -> None:
    made = debian.prepare((), ["sudo", "postgresql"])
    with file_server(made / "repository") as apt, bench.cluster(allow_loopback=True) as (_, client):
        layers = [(made / "root.tar").read_bytes(), debian.sources_layer(f"http://{apt}/")]
        image = build_image(layers).save(bench.scratch / "debian.tar")
        with client.create(image=image, egress=[apt], memory=MEMORY) as box:
            bench.compare("apt-get install sudo postgresql", "s", timed(partial(bash, box, INSTALL)))
            check(box)
            sudo, plain = (
                median(timed(partial(bash, box, script, "dev")) for _ in range(bench.rounds(20)))
                for script in ("sudo id", "id")
            )
            bench.compare("a command under sudo, p50", "s", sudo, plain, "the same without")
        mib = 300 if bench.quick else 2048
        root, kept = (cycle_seconds(client, path, mib) for path in ("/big", "/workspace/big"))
        bench.compare(f"a suspend and a wake, with {mib} MiB in the root", "s", root, kept, "a kept folder")


def check(box: Actor) -> None:
    bash(box, START, "dev")
    assert b"password is required" in box.exec(["sudo", "-n", "id"], user="other").stderr
    box.suspend()
    with box.fork()[0] as child:
        assert bash(child, "sudo -u postgres psql -Atc 'select * from t'", "dev") == b"42\n"


def cycle_seconds(client: Client, path: str, mib: int) -> float:
    with client.create(memory=MEMORY) as box:
        bash(box, f"head -c {mib}M /dev/urandom >{path}")
        box.checkpoint()
        bash(box, "true")
        return timed(box.suspend) + timed(partial(bash, box, f"test $(stat -c %s {path}) = {mib << 20}"))


def bash(box: Actor, script: str, user: str | None = None) -> bytes:
    done = box.exec(["bash", "-ec", script], user=user)
    assert done.exit_code == 0, (script, done.stdout[-2000:], done.stderr[-2000:])
    return done.stdout
