"""The script that runs a private Ray head: `ray_head.py SESSIONS_FOLDER SOCKETS_FOLDER WORKERS_HOME`.

It prints Ray's address, and on SIGTERM or the end of its input kills every process below it. As their
subreaper it also holds those that left their session or lost their parent, as sandboxes do.
"""

# Ray's internals have few type annotations.
# mypy: disable-error-code="attr-defined, no-untyped-call, arg-type"

import contextlib
import ctypes
import os
import signal
import socket
import sys
import threading
import traceback
from typing import Any

import psutil

PR_SET_CHILD_SUBREAPER = 36
IDLE_COMMAND = '/bin/sh -c "exec sleep 2147483647"'  # The shell swallows the options that Ray appends.
OBJECT_STORE_BYTES = 80 << 20  # About the least that Ray accepts. Snapshots never pass through it.


def start_ray(sessions: str, sockets: str, workers_home: str) -> str:
    """Start only what actors need. `ray start` cannot leave out the rest, so this uses Ray's internals."""
    from ray._private import services
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._raylet import persist_port

    class NodeWithoutDashboard(Node):
        def start_api_server(self, **_: Any) -> None:
            """Skip the dashboard, whose process starts even when switched off, and probes cloud metadata."""

        def start_raylet(self, *args: Any, **kwargs: Any) -> None:
            # The raylet waits to hear these from the dashboard's agent. -1 is Ray's "not in use".
            for name in ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port"):
                persist_port(self.get_session_dir_path(), self.node_id, name, -1)
            super().start_raylet(*args, **kwargs)

    start_process = services.start_ray_process

    def start_with_idle_agents(command: list[str], *args: Any, **kwargs: Any) -> Any:
        """Replace each agent by a sleep: the raylet needs them, but for our actors never an answer."""
        for flag in ("--dashboard_agent_command=", "--runtime_env_agent_command="):
            command = [flag + IDLE_COMMAND if word.startswith(flag) else word for word in command]
        return start_process(command, *args, **kwargs)

    services.start_ray_process = start_with_idle_agents
    # Left to hear this port from the agent, the raylet gives up after 15 s, which a busy machine can take.
    with socket.create_server(("127.0.0.1", 0)) as free:
        agent_port = free.getsockname()[1]
    settings = RayParams(
        runtime_env_agent_port=agent_port,
        node_ip_address="127.0.0.1",
        temp_dir=sessions,
        plasma_store_socket_name=f"{sockets}/plasma",
        raylet_socket_name=f"{sockets}/raylet",
        object_store_memory=OBJECT_STORE_BYTES,
        num_gpus=0,
        resources={"TPU": 0},  # Ray would ask the cloud's metadata server about any that it found.
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        env_vars={"HOME": workers_home},  # boto3 finds the user's credentials there.
    )
    node = NodeWithoutDashboard(settings, head=True, shutdown_at_exit=False, spawn_reaper=False)
    return str(node.address)


def _start_in_child() -> None:
    """Start Ray from a child process, so that the memory of Ray's modules is freed when it exits."""
    if os.fork() == 0:
        try:
            answer = os.dup(1)
            os.dup2(2, 1)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.write(answer, f"{start_ray(*sys.argv[1:])}\n".encode())
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.dup2(2, 1)


def _reap_until_alone() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def _terminate_at_end_of_input() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    _start_in_child()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    (reaper := threading.Thread(target=_reap_until_alone, daemon=True)).start()
    threading.Thread(target=_terminate_at_end_of_input, daemon=True).start()
    signal.sigwait({signal.SIGTERM})
    while reaper.is_alive():  # An empty scan proves nothing: it misses the children of one that exits.
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        reaper.join(0.01)


if __name__ == "__main__":
    main()
