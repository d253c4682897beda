"""The table of commands. Each is imported only when it runs, which keeps the quick ones quick."""

from __future__ import annotations

import pkgutil
import sys
from typing import TYPE_CHECKING, Any

import click

from ax_api.cli.session import Session, add_global_flags
from ax_api.cli.text import did_you_mean

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# Heading -> name -> ("module:attribute" under ax_api.cli, summary).
SECTIONS = {
    "Resources": {
        "apply": ("resources.apply:apply", "Create or update resources from manifests"),
        "get": ("resources.read:get", "List resources, or print one"),
        "describe": ("resources.read:describe", "Show a resource's state and events"),
        "delete": ("resources.delete:delete", "Delete resources"),
        "build": ("build:build", "Build an image from a Dockerfile"),
        "create": ("resources.secrets:create", "Create or rotate a secret"),
    },
    "Tasks and actors": {
        "watch": ("tasks.follow:watch", "Follow a Task until it runs or ends"),
        "wait": ("tasks.wait:wait", "Wait until Tasks are Ready or Completed"),
        "suspend": ("tasks.lifecycle:suspend", "Store a Task or actor and free its memory"),
        "resume": ("tasks.lifecycle:resume", "Carry on where it was suspended"),
        "fork": ("tasks.lifecycle:fork", "Copy a Task or actor, memory included"),
        "rerun": ("tasks.results:rerun", "Start finished Tasks again, on fresh files"),
        "approve": ("tasks.approvals:approve", "Approve what a Task is waiting to do"),
        "deny": ("tasks.approvals:deny", "Deny what a Task is waiting to do"),
        "logs": ("tasks.logs:logs", "Print what its command wrote"),
        "trace": ("tasks.trace:trace", "Print what it did, as JSON lines"),
        "outputs": ("tasks.results:outputs", "Fetch the files that a finished Task kept"),
        "ssh": ("sandbox.ssh:ssh", "Run a command or a shell in it"),
        "cp": ("sandbox.copy:cp", "Copy files into or out of it"),
        "tunnel": ("sandbox.tunnel:tunnel", "Forward local ports to it"),
        "url": ("sandbox.url:url", "Print a URL that opens one of its ports in a browser"),
    },
    "Cluster": {
        "up": ("cluster.start:up", "Start a cluster"),
        "down": ("cluster.down:down", "Suspend everything and stop the cluster"),
        "top": ("top:top", "Watch the workers, and the actors in their memory"),
        "demo": ("cluster.demo:demo", "Run many actors in little memory, on a throwaway cluster"),
        "setup": ("cluster.machine:setup", "Fetch missing programs and the default image"),
        "doctor": ("cluster.machine:doctor", "Check that this machine can run sandboxes"),
        "token": ("cluster.token:token", "Create or revoke access tokens"),
        "set": ("cluster.quotas:set_command", "Set an atespace's quota"),
        "usage": ("cluster.quotas:usage", "Show token totals by Model and label"),
        "e2b": ("cluster.e2b:e2b", "Point programs written for E2B at this cluster"),
        "drain": ("cluster.maintenance:drain", "Move every actor off a worker"),
        "check": ("cluster.maintenance:check", "Verify the records and the store"),
        "gc": ("cluster.maintenance:gc", "Delete stored data that nothing refers to"),
        "backup": ("cluster.maintenance:backup", "Back up the cluster's records"),
        "restore": ("cluster.start:restore", "Restore a backup"),
    },
    "Other": {
        "ctx": ("about:ctx", "Show which server is used, and whether it answers"),
        "completion": ("about:completion", "Print a shell completion script"),
        "version": ("about:version", "Print the version"),
        "help": ("about:help_command", "Show help for a command"),
    },
}
COMMANDS = {name: entry for section in SECTIONS.values() for name, entry in section.items()}
ALIASES = {"context": "ctx"}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        entry = COMMANDS.get(ALIASES.get(cmd_name, cmd_name))
        return add_global_flags(pkgutil.resolve_name(f"ax_api.cli.{entry[0]}")) if entry else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS | ALIASES and not ctx.resilient_parsing:
            ctx.fail(f"unknown command {args[0]!r}{did_you_mean(args[0], COMMANDS)}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, section in SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(10), summary) for name, (_, summary) in section.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        from click.shell_completion import CompletionItem  # Late, to start quickly.

        names = [name for name in COMMANDS if name.startswith(incomplete)]
        options = click.Command.shell_complete(self, ctx, incomplete)
        return [CompletionItem(name, help=COMMANDS[name][1]) for name in names] + options

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            grpc = sys.modules.get("grpc")  # Commands that call no server never import it.
            if grpc and isinstance(error, grpc.RpcError):
                raise Session.of(ctx).endpoint.translate(error) from error
            raise


@add_global_flags
@click.group(
    cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
def ax() -> None:
    """Run many stateful agents on a few warm workers.

    \b
    Examples:
      ax up --detach
      ax apply -f task.yaml
      ax get tasks
    """
