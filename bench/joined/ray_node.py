"""Keeps one Ray node until its input ends: `ray_node.py FOLDER OWN_ADDRESS HEADS_ADDRESS`.

It is started as the product starts its own, without the dashboard's process. That process is what probes
cloud metadata and posts the usage report.
"""

# Ray's internals have few type annotations.
# mypy: disable-error-code="method-assign, assignment"

from collections.abc import Callable

from substrate.cluster import ray_head

PORT = 6380
start_private_head = ray_head.start_ray


def start(folder: str, address: str, head: str) -> str:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    role = {"gcs_server_port": PORT} if address == head else {"gcs_address": f"{head}:{PORT}"}
    RayParams.__init__ = _overriding(RayParams.__init__, node_ip_address=address, num_cpus=1, **role)
    Node.__init__ = _overriding(Node.__init__, head=address == head)
    return start_private_head(f"{folder}/ray", f"{folder}/sockets", folder)


def _overriding(function: Callable[..., None], **settings: object) -> Callable[..., None]:
    return lambda *args, **given: function(*args, **given | settings)


if __name__ == "__main__":
    ray_head.start_ray = start
    ray_head.main()
