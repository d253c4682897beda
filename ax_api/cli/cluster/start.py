"""`ax up` and `ax restore`, which both take a cluster's settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ax_api.cli.text import report
from substrate.client.endpoint import find_home
from substrate.cluster.launch import launch, make_settings
from substrate.model.settings import Settings


def setting(name: str, metavar: str, text: str, default: str = "", kind: type = str) -> Callable[[Any], Any]:
    """An option that is also an `AX_` variable, with its default left to `Settings`."""
    field = name.replace("-", "_")
    shown = default or getattr(Settings, field)
    return click.option(
        f"--{name}",
        metavar=metavar,
        type=kind,
        is_flag=kind is bool,
        default=None,
        envvar=f"AX_{field.upper()}",
        help=text + (f"  [default: {shown}]" if shown else ""),
    )


@click.command()
@click.option("-d", "--detach", is_flag=True, help="Return once the cluster serves, and leave it running.")
@setting("workers", "N", "Workers on each node.", kind=int)
@setting("slots", "N", "How many actors each worker lets run at once.", "by the node's cores", kind=int)
@setting("max-residents", "N", "How many actors each worker keeps in memory.", kind=int)
@setting("memory", "SIZE", "For each worker's running and frozen actors.", "a share of 70% of the node's")
@setting("store", "URL", "s3://BUCKET/PREFIX, or a folder.", "AX_HOME/store")
@setting("redis", "URL", "A Redis to use.", "a private one")
@setting("ray", "ADDRESS", "A Ray cluster to join.", "a private one")
@setting("advertise", "HOST", "With --ray: this machine's address for other servers.", "the one facing Ray")
@setting("listen", "HOST:PORT", "The API's address.")
@setting("router-listen", "HOST:PORT", "The router's address.")
@setting("proxy-listen", "HOST:PORT", "With --ray: the router's address on each node.", "127.0.0.1:8003")
@setting("e2b-listen", "HOST:PORT", "The address of E2B's API.", "127.0.0.1:8002")
@setting("metrics-listen", "HOST:PORT", "The address of Prometheus's /metrics.")
@setting("preview-domain", "DOMAIN[:PORT]", "Where browsers find the router, as *.DOMAIN.", "localhost")
@setting("tls-cert", "FILE", "A certificate chain for the API, the router and E2B's API.")
@setting("tls-key", "FILE", "Its private key.")
@setting("tls-in-front", "", "Listen beyond loopback without TLS, because a proxy ends it.", kind=bool)
@setting("key-file", "FILE", "The key that encrypts snapshots and secrets.", "AX_HOME/key")
@setting("secrets-dir", "DIR", "Mounted secrets, as DIR/ATESPACE/NAME/KEY.")
@setting("idle-timeout", "DURATION", "Suspend an actor that has been idle this long.", "5m")
@setting("idle-node-timeout", "DURATION", "With --ray, give back a node that is spare this long.", "never")
@setting("min-nodes", "N", "How many nodes keep their workers all the same.", kind=int)
@setting("checkpoint-every", "DURATION", "Store a running actor that has changed this often.", "60s")
@setting("trace-retention", "DURATION", "Keep each line of a trace this long.", "30d")
@setting("queue-limit", "N", "How many actors callers may wait for.", kind=int)
@setting("cache-size", "SIZE", "Each node's cache of snapshots.", "8Gi")
@setting("disk-limit", "SIZE", "What an actor may write to each kept folder.", "32Gi")
@setting("file-limit", "N", "How many files it may have there.", kind=int)
@setting("no-auth", "", "Let the API take calls with no token. Only on loopback.", kind=bool)
@setting("instance-role", "", "Let boto3 ask the cloud's metadata address for a role.", kind=bool)
@setting("allow-loopback", "", "Let egress rules reach this machine as host.ax.internal.", kind=bool)
@click.option(
    "--python-actors",
    metavar="on|off",
    type=bool,
    envvar="AX_PYTHON_ACTORS",
    help="Run Python objects, without gVisor.  [default: on if embedded and on loopback]",
)
def up(detach: bool, **given: Any) -> None:
    """Start a cluster. Each option is also a variable: --router-listen is AX_ROUTER_LISTEN.

    AX_HOME remembers --store, --redis and --key-file, and refuses those of another cluster.

    \b
    Examples:
      ax up --detach
      ax up --workers 4 --memory 8Gi --store s3://my-bucket/ax
    """
    settings = make_settings(home=find_home(), **given)
    report("Starting the cluster")
    if detach:
        announce(launch(settings, report, detached=True).addresses, "Stop it with `ax down`.")
        return
    from substrate.cluster.server import run

    run(settings, report, lambda addresses: announce(asdict(addresses), "Ctrl-C or `ax down` stops it."))


def announce(addresses: Mapping[str, str], advice: str) -> None:
    click.echo(f"The cluster is up. API: {addresses['api']}, router: {addresses['router']}. {advice}")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@setting("store", "URL", "The store that the backup was made on, or a copy.", "AX_HOME/store")
@setting("redis", "URL", "An empty Redis.", "a private one")
@setting("key-file", "FILE", "The key of the cluster that was backed up.", "AX_HOME/key")
@setting("instance-role", "", "Let boto3 ask the cloud's metadata address for a role.", kind=bool)
def restore(file: Path, **given: object) -> None:
    """Put a backup's records into an empty Redis, for the next `ax up`.

    An option that is left out is the one that AX_HOME remembers. Those that are given are remembered.

    The cluster that was backed up must be stopped for good: two sets of records cannot share a store.

    \b
    Examples:
      ax restore monday.axbackup
      ax restore monday.axbackup --redis redis://db:6379 --store s3://my-bucket/ax --key-file ax.key
    """
    from substrate.cluster import restoring  # Late, to start quickly.

    name = restoring.restore(make_settings(home=find_home(), **given), file, report)
    click.echo(
        f"Restored backup {name}. Next:\n"
        "  ax up           to start on those records\n"
        "  ax check        to see that the store still has every snapshot\n"
        "  ax token list   tokens that were revoked after the backup are valid again\n"
        "  ax gc --adopt   to delete what was stored after the backup. Until then nothing is collected"
    )
