import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from ax_api.cli.cluster.start import up
from substrate.cluster.launch import make_settings
from substrate.provision.programs import conda_program

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@pytest.fixture(scope="module")
def built():
    command = [conda_program("kustomize", "kustomize"), "build", ROOT / "deploy/kubernetes"]
    documents = yaml.safe_load_all(subprocess.run(command, capture_output=True, check=True).stdout)
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


@pytest.fixture(scope="module")
def pods(built):
    ray = built["RayCluster", "ax"]["spec"]
    owners = {
        "server": built["Deployment", "ax"]["spec"],
        "head": ray["headGroupSpec"],
        "worker": ray["workerGroupSpecs"][0],
    }
    return {name: owner["template"]["spec"] for name, owner in owners.items()}


def variables(container):
    return {each["name"]: each["value"] for each in container["env"] if "value" in each}


def test_pods_have_probes_and_least_privilege(pods):
    for name, pod in pods.items():
        assert pod["securityContext"]["runAsNonRoot"] and not pod["automountServiceAccountToken"]
        assert {"startupProbe", "readinessProbe", "livenessProbe"} <= pod["containers"][0].keys()
        for container in (*pod.get("initContainers", ()), *pod["containers"]):
            assert container["image"] == f"ax-substrate:{PROJECT['project']['version']}"
            assert {each["name"] for each in container["volumeMounts"]} <= {v["name"] for v in pod["volumes"]}
            security = container["securityContext"]
            assert security["capabilities"] == {"drop": ["ALL"]} and security["readOnlyRootFilesystem"]
            assert not security["allowPrivilegeEscalation"] and "privileged" not in security
            assert ("procMount" in security) == (pod.get("hostUsers") is False) == (name == "worker")


def test_the_head_reports_to_nobody(built, pods):
    (head,) = pods["head"]["containers"]
    assert {"configMapRef": {"name": "ax-ray"}} in head["envFrom"]
    settings = built["ConfigMap", "ax-ray"]["data"]
    assert settings["RAY_USAGE_STATS_ENABLED"] == "0"
    assert settings["RAY_USAGE_STATS_REPORT_URL"].startswith("http://127.0.0.1:")
    mounted = {each["mountPath"]: each.get("subPath") for each in head["volumeMounts"]}
    file = mounted[f"{variables(head)['HOME']}/ray_bootstrap_config.yaml"]
    assert built["ConfigMap", "ax-files"]["data"][file] == "{}"


def test_ray_takes_the_options_that_it_is_given(built, pods):
    ray = built["RayCluster", "ax"]["spec"]
    assert ray["rayVersion"] == version("ray")
    line = pods["server"]["containers"][0]["command"][-1].splitlines()[0]
    given = {word.partition("=")[0] for word in shlex.split(line)[2:]}
    for group in (ray["headGroupSpec"], *ray["workerGroupSpecs"]):
        given |= {f"--{name}" for name in group["rayStartParams"]}
    listing = "from ray.scripts.scripts import start; print(*(o for p in start.params for o in p.opts))"
    known = subprocess.run([sys.executable, "-c", listing], capture_output=True, text=True, check=True).stdout
    assert given <= set(known.split())


def test_rays_autoscaler_can_read_the_cluster_and_grow_it(built, pods):
    from ray.autoscaler._private.kuberay import autoscaling_config, node_provider

    cluster = built["RayCluster", "ax"]
    assert cluster["spec"]["enableInTreeAutoscaling"]
    config = autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster)
    group = config["available_node_types"]["sandboxes"]
    assert group["resources"]["CPU"] > 0 and group["max_workers"] > group["min_workers"]
    assert config["idle_timeout_minutes"] == 1 and config["provider"]["type"] == "kuberay"
    assert cluster["spec"]["autoscalerOptions"]["version"] == "v2"  # Only it keeps a node that has a worker.

    sidecar, (head,) = cluster["spec"]["autoscalerOptions"], pods["head"]["containers"]
    assert [each for each in head["env"] if each["name"].startswith("RAY_AUTH")] == sidecar["env"]
    assert sidecar["securityContext"] == head["securityContext"]
    mounts = {each["mountPath"]: each["name"] for each in sidecar["volumeMounts"]}
    assert set(mounts.values()) <= {volume["name"] for volume in pods["head"]["volumes"]}
    token_volume = mounts[str(Path(node_provider.IN_CLUSTER_TOKEN_PATH).parent)]
    assert token_volume not in {each["name"] for each in head["volumeMounts"]}


def test_ax_up_takes_the_servers_variables(pods, monkeypatch, tmp_path):
    given = {name: text for name, text in variables(pods["server"]["containers"][0]).items() if "AX_" in name}
    given |= {"AX_REDIS": "redis://redis:6379", "AX_STORE": "s3://bucket/ax"}
    assert given.keys() <= {option.envvar for option in up.params}
    for name, text in given.items():
        monkeypatch.setenv(name, text)
    options = up.make_context("up", []).params
    del options["detach"]
    settings = make_settings(home=tmp_path, **options)
    assert not settings.embedded and not settings.runs_python_actors and settings.tls_cert
    assert settings.idle_node_timeout == 600


def test_clients_reach_the_proxies_and_no_other_port_of_their_pods(built, pods):
    labels = built["RayCluster", "ax"]["spec"]["workerGroupSpecs"][0]["template"]["metadata"]["labels"]
    service, policy = built["Service", "ax-proxies"]["spec"], built["NetworkPolicy", "proxies"]["spec"]
    assert service["selector"] == policy["podSelector"]["matchLabels"] == labels
    (worker,), (port,) = pods["worker"]["containers"], service["ports"]
    (number,) = [each["containerPort"] for each in worker["ports"] if each["name"] == port["targetPort"]]
    assert variables(pods["server"]["containers"][0])["AX_PROXY_LISTEN"] == f"0.0.0.0:{number}"
    assert worker["readinessProbe"]["tcpSocket"] == {"port": number}
    assert policy["ingress"] == [{"ports": [{"port": number}]}]


def test_the_servers_volume_is_prepared_again_after_a_restart(pods, tmp_path):
    for folder in ("var/lib/ax/cache/images", "volume", "etc/ax"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "etc/ax/token").write_text("secret")
    (prepare,) = pods["server"]["initContainers"]
    for _ in range(2):
        subprocess.run([re.sub(" /", f" {tmp_path}/", word) for word in prepare["command"]], check=True)
    assert (tmp_path / "volume/home/token").read_text() == "secret"
    assert (tmp_path / "volume/cache/images").is_dir()


def test_the_image_is_built_from_all_that_the_wheel_needs():
    sent = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line.startswith("!")}
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert {"pyproject.toml", PROJECT["project"]["readme"], *packages} <= sent
