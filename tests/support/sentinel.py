"""A real Redis primary with one replica and three Sentinels, on loopback."""

import os
import signal
import socket
from contextlib import ExitStack, suppress

import redis

from substrate.provision.programs import redis_server
from substrate.system.child_process import ChildProcess
from tests.support.certificates import write_certificate
from tests.support.programs import eventually

NAME, PASSWORD, SENTINEL_PASSWORD = "ax", "hunter2/", "watch&word"
# Sentinel's own periods, in milliseconds, shortened so that a fail-over takes about a second.
PERIODS = (
    "info-period",
    200,
    "ping-period",
    100,
    "ask-period",
    100,
    "publish-period",
    100,
    "tilt-period",
    100,
)


class Replicated:
    """`with Replicated(folder)`. Nothing fails over by itself, however slow the machine is."""

    def __init__(self, folder, *, tls=False):
        self._folder, self._cleanup, self._processes = folder, ExitStack(), {}
        self._certificate = folder / "certificate.pem" if tls else None
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(5)]
            self.ports = [each.getsockname()[1] for each in sockets]
        self.primary, self.replica, *self.sentinels = self.ports
        hosts = ",".join(f"127.0.0.1:{port}" for port in self.sentinels)
        self.url = f"redis{'s' * tls}+sentinel://:hunter2%2F@{hosts}/{NAME}?sentinel_password=watch%26word"
        if tls:
            write_certificate(self._certificate)
            self.url += f"&ssl_ca_certs={self._certificate}"

    def __enter__(self):
        with self._cleanup:
            data = [
                f"requirepass {PASSWORD}",
                f"masterauth {PASSWORD}",
                "repl-diskless-sync-delay 0",
                'save ""',
            ]
            self._start(self.primary, data)
            self._start(self.replica, [*data, f"replicaof 127.0.0.1 {self.primary}"])
            eventually(lambda: self._ask(self.replica, "INFO")["master_link_status"] == "up")
            watch = [
                f"requirepass {SENTINEL_PASSWORD}",
                f"sentinel monitor {NAME} 127.0.0.1 {self.primary} 2",
            ]
            watch += [f"sentinel auth-pass {NAME} {PASSWORD}", f"sentinel failover-timeout {NAME} 2000"]
            for port in self.sentinels:
                self._start(port, watch, "--sentinel")
            self._tell_sentinels("DEBUG", *PERIODS)
            eventually(lambda: all(len(others) == 2 for others in self._tell_sentinels("SENTINELS", NAME)))
            eventually(
                lambda: all(found and "ok" in found[0] for found in self._tell_sentinels("REPLICAS", NAME))
            )
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def stall_replica(self):
        """It gets no more writes, and the Sentinels have yet to notice."""
        os.kill(self._processes[self.replica].pid, signal.SIGSTOP)
        self._ask(self.primary, "CLIENT", "KILL", "TYPE", "replica")

    def hold_replica_back(self):
        self.stall_replica()
        self._tell_sentinels("SET", NAME, "down-after-milliseconds", 500)
        eventually(lambda: all("s_down" in str(each) for each in self._tell_sentinels("REPLICAS", NAME)))

    def fail_over(self):
        self._processes[self.primary].stop(0)
        os.kill(self._processes[self.replica].pid, signal.SIGCONT)
        self._tell_sentinels("SET", NAME, "down-after-milliseconds", 500)
        promoted = [["127.0.0.1", str(self.replica)]] * 3
        eventually(lambda: self._tell_sentinels("GET-MASTER-ADDR-BY-NAME", NAME) == promoted)
        self._tell_sentinels("SET", NAME, "down-after-milliseconds", 60_000)

    def forget_old_primary(self):
        self._tell_sentinels("RESET", NAME)

    def _start(self, port, lines, *flags):
        (folder := self._folder / str(port)).mkdir()
        lines = [
            *lines,
            "bind 127.0.0.1",
            "locale-collate C",
            "hz 50",
            f"port {0 if self._certificate else port}",
        ]
        if self._certificate:
            lines += [f"tls-port {port}", "tls-replication yes", "tls-auth-clients no"]
            lines += [f"tls-{kind}-file {self._certificate}" for kind in ("cert", "key", "ca-cert")]
        (folder / "conf").write_text("\n".join(lines) + "\n")
        process = ChildProcess([redis_server(), folder / "conf", *flags], log=folder / "log", cwd=folder)
        self._processes[port] = process
        self._cleanup.callback(process.stop, 0)

        def answers():
            assert process.running(), process.last_output()
            with suppress(redis.ConnectionError):
                return self._ask(port, "PING")

        eventually(answers)

    def _tell_sentinels(self, *words):
        return [self._ask(port, "SENTINEL", *words) for port in self.sentinels]

    def _ask(self, port, *words):
        password = SENTINEL_PASSWORD if port in self.sentinels else PASSWORD
        tls = {"ssl": True, "ssl_ca_certs": self._certificate} if self._certificate else {}
        options = {"password": password, "protocol": 2, "decode_responses": True, "retry": None, **tls}
        with redis.Redis("127.0.0.1", port, **options) as client:
            return client.execute_command(*words)
