"""A Ray head on loopback, with Ray's autoscaler and fake multi-node provider: `autoscaled_ray.py FOLDER`.

It is started as the product starts its own, without the dashboard's process, which probes cloud metadata and
posts the usage report. Ray's `AutoscalingCluster` would start that, and end every Ray on the machine.
"""

import json
import logging
import os
import secrets
import socket

from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider

from substrate.cluster import ray_head

start_private_head = ray_head.start_ray
ENVIRON = {
    "RAY_FAKE_CLUSTER": "1",
    "RAY_enable_autoscaler_v2": "1",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
COMMANDS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")


class Provider(FakeMultiNodeProvider):
    def _next_hex_node_id(self):
        return secrets.token_hex(28)  # As real ones are. Its own all start alike.


def configuration(address):
    node = {"CPU": 1, "TPU": 0, "object_store_memory": ray_head.OBJECT_STORE_BYTES}
    return {
        "cluster_name": "test",
        "provider": {"type": "external", "module": "__main__.Provider", "gcs_address": address}
        | dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True),
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            "node": {"resources": node, "node_config": {}, "max_workers": 1},
        },
        "max_workers": 1,
        "idle_timeout_minutes": 0.05,
        "file_mounts": {},
        "cluster_synced_files": [],
    } | {f"{kind}_commands": [] for kind in COMMANDS}


def start(folder):
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._raylet import persist_port
    from ray.autoscaler.v2.instance_manager.config import FileConfigReader
    from ray.autoscaler.v2.monitor import AutoscalerMonitor

    make_settings, start_raylet = RayParams.__init__, Node.start_raylet
    head = {"RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID, "RAY_NODE_TYPE_NAME": "ray.head.default"}

    def settings(self, **given):
        ours = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "include_log_monitor": False}
        if "gcs_address" in given:
            with socket.create_server(("127.0.0.1", 0)) as free:
                ours["runtime_env_agent_port"] = free.getsockname()[1]
            sockets = f"{folder}/sockets/{secrets.token_hex(2)}"
            ours |= {
                "plasma_store_socket_name": f"{sockets}-plasma",
                "raylet_socket_name": f"{sockets}-raylet",
            }
            ours |= {"temp_dir": f"{folder}/ray"}
        else:
            ours["env_vars"] = given["env_vars"] | head
        make_settings(self, **given | ours)

    def start_without_agents(self, *args, **kwargs):
        for name in ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port"):
            persist_port(self.get_session_dir_path(), self.node_id, name, -1)
        start_raylet(self, *args, **kwargs)

    RayParams.__init__, Node.start_raylet = settings, start_without_agents
    address = start_private_head(f"{folder}/ray", f"{folder}/sockets", folder)
    with open(f"{folder}/autoscaling.json", "w") as file:
        json.dump(configuration(address), file)
    monitor = AutoscalerMonitor(address, FileConfigReader(file.name))
    with open(f"{folder}/address.new", "w") as file:
        file.write(address)
    os.rename(file.name, f"{folder}/address")
    logging.getLogger("ray").setLevel(logging.INFO)
    monitor.run()


if __name__ == "__main__":
    ray_head.start_ray = start
    ray_head.main()
