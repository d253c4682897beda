"""A real Redis primary with one replica and three Sentinels, for the tests and the chaos run."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
import redis

from bench.chaos.subject import retry
from bench.seaweed import free_ports
from substrate.provision.programs import redis_server
from substrate.system.child_process import ChildProcess
from substrate.system.socket_paths import short_folder

NAME, PASSWORD, SENTINEL_PASSWORD = "ax", "hunter2/", "watch&word"
# Sentinel's own periods, in milliseconds, shortened so that a fail-over takes about a second.
PERIODS = {"info": 200, "ping": 100, "ask": 100, "publish": 100, "tilt": 100}


class Replicated:
    """`with Replicated(folder)`. Nothing fails over by itself, however slow the machine is.

    `certificate` is a file that holds its key too. `enter` is the start of a command that runs a program
    where `host` is a local address.
    """

    def __init__(
        self,
        folder: Path,
        *,
        certificate: Path | None = None,
        host: str = "127.0.0.1",
        enter: Sequence[str] = (),
    ) -> None:
        self._folder, self._certificate, self._host, self._enter = folder, certificate, host, enter
        self._cleanup = ExitStack()
        self._processes: dict[int, ChildProcess] = {}
        self.ports = free_ports(5)
        self.primary, self.replica, *self.sentinels = self.ports
        hosts = ",".join(f"{host}:{port}" for port in self.sentinels)
        scheme = "rediss" if certificate else "redis"
        self.url = f"{scheme}+sentinel://:hunter2%2F@{hosts}/{NAME}?sentinel_password=watch%26word"
        if certificate:
            self.url += f"&ssl_ca_certs={certificate}"

    def __enter__(self) -> Replicated:
        with self._cleanup:
            self._sockets = short_folder(self._folder / "sentinels")
            self._cleanup.callback(shutil.rmtree, self._sockets)
            self._cleanup.callback(self._stop)
            self._start_redis(self.primary)
            self._start_replica()
            watch = [
                f"requirepass {SENTINEL_PASSWORD}",
                f"sentinel monitor {NAME} {self._host} {self.primary} 2",
                f"sentinel auth-pass {NAME} {PASSWORD}",
                f"sentinel failover-timeout {NAME} 2000",
            ]
            for port in self.sentinels:
                self._start(port, watch, "--sentinel")
            for name, period in PERIODS.items():
                self._tell_sentinels("DEBUG", f"{name}-period", period)
            retry(
                lambda: all(len(others) == 2 for others in self._tell_sentinels("SENTINELS", NAME)),
                "the Sentinels know each other",
            )
            self._await_replica()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def process(self, port: int) -> psutil.Process:
        return psutil.Process(self._processes[port].pid)

    def stall_replica(self) -> None:
        """It gets no more writes, and the Sentinels have yet to notice."""
        self.process(self.replica).suspend()
        self._ask(self.primary, "CLIENT", "KILL", "TYPE", "replica")

    def hold_replica_back(self) -> None:
        self.stall_replica()
        self._tell_sentinels("SET", NAME, "down-after-milliseconds", 500)
        retry(
            lambda: all("s_down" in str(each) for each in self._tell_sentinels("REPLICAS", NAME)),
            "the Sentinels give the replica up",
        )

    def kill_primary(self) -> None:
        if (primary := self._processes[self.primary]).running():
            primary.stop(0)

    def fail_over(self) -> None:
        self.kill_primary()
        self.process(self.replica).resume()
        self._tell_sentinels("SET", NAME, "down-after-milliseconds", 500)
        promoted = [[self._host, str(self.replica)]] * 3
        retry(lambda: self._tell_sentinels("GET-MASTER-ADDR-BY-NAME", NAME) == promoted, "it is promoted")
        self._tell_sentinels("SET", NAME, "down-after-milliseconds", 60_000)
        self.primary, self.replica = self.replica, self.primary

    def forget_old_primary(self) -> None:
        self._tell_sentinels("RESET", NAME)

    def bring_old_primary_back(self) -> None:
        """As the new one's replica."""
        self._start_replica()
        self._await_replica()

    def _start_replica(self) -> None:
        self._start_redis(self.replica, f"replicaof {self._host} {self.primary}")
        retry(lambda: self._ask(self.replica, "INFO")["master_link_status"] == "up", "the replica follows")

    def _await_replica(self) -> None:
        def is_in_step(found: list[list[str]]) -> bool:
            return bool(found) and {"ok", "slave", str(self.replica)} <= set(found[0])

        retry(lambda: all(map(is_in_step, self._tell_sentinels("REPLICAS", NAME))), "the replica is in step")

    def _start_redis(self, port: int, *lines: str) -> None:
        login = f"requirepass {PASSWORD}", f"masterauth {PASSWORD}"
        self._start(port, [*login, "repl-diskless-sync-delay 0", 'save ""', *lines])

    def _start(self, port: int, lines: list[str], *flags: str) -> None:
        (folder := self._folder / str(port)).mkdir(exist_ok=True)
        lines = [*lines, f"dir {folder}", f"bind {self._host}", f"unixsocket {self._sockets / str(port)}"]
        lines += ["locale-collate C", "hz 50", f"port {0 if self._certificate else port}"]
        if self._certificate:
            lines += [f"tls-port {port}", "tls-replication yes", "tls-auth-clients no"]
            lines += [f"tls-{kind}-file {self._certificate}" for kind in ("cert", "key", "ca-cert")]
        (folder / "conf").write_text("\n".join(lines) + "\n")
        process = self._processes[port] = ChildProcess(
            [*self._enter, redis_server(), folder / "conf", *flags], log=folder / "log", cwd=folder
        )

        def answers() -> bool:
            if not process.running():
                raise RuntimeError(f"Redis did not start: {process.last_output()}")
            with suppress(redis.ConnectionError):
                return bool(self._ask(port, "PING"))
            return False

        retry(answers, "Redis answers")

    def _stop(self) -> None:
        for process in self._processes.values():
            if process.running():
                process.stop(0)

    def _tell_sentinels(self, *words: object) -> list[Any]:
        return [self._ask(port, "SENTINEL", *words) for port in self.sentinels]

    def _ask(self, port: int, *words: object) -> Any:
        with redis.Redis(
            unix_socket_path=str(self._sockets / str(port)),
            password=SENTINEL_PASSWORD if port in self.sentinels else PASSWORD,
            protocol=2,
            decode_responses=True,
            retry=None,  # type: ignore[arg-type]
        ) as client:
            return client.execute_command(*words)
