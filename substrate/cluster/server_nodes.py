"""Which of Ray's nodes must stay: its head, and those on which one of our servers runs."""

from __future__ import annotations

import time
from typing import Any

_NAMESPACE, _PREFIX = "ax-servers", b"node:"
_SILENT_SECONDS = 600  # A server that restarts keeps its node.


def releasable(nodes: list[dict[str, Any]]) -> list[str]:
    """The ids of those that may go. Every server's driver calls this often, which marks its own node."""
    import ray
    from ray.experimental import internal_kv as kv

    own, now, staying = ray.get_runtime_context().get_node_id(), time.time(), set()
    kv._internal_kv_put(_PREFIX + own.encode(), str(now), namespace=_NAMESPACE)
    for key in kv._internal_kv_list(_PREFIX, namespace=_NAMESPACE):
        if now - float(kv._internal_kv_get(key, namespace=_NAMESPACE) or 0) < _SILENT_SECONDS:
            staying.add(key.removeprefix(_PREFIX).decode())
        else:
            kv._internal_kv_del(key, namespace=_NAMESPACE)
    others = (node for node in nodes if "node:__internal_head__" not in node["Resources"])
    return [node["NodeID"] for node in others if node["NodeID"] not in staying]
