"""Plans the repositories, files and commands for each Workspace that a Task binds. No I/O."""

from __future__ import annotations

import hashlib
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import msgspec

from ax_api.proto import ax_pb2 as ax
from ax_api.resources.validation import binding_path, clean_path, repository_dir, repository_url
from substrate.model.egress_rules import endpoint
from substrate.proto import control_pb2 as pb

DEFAULT_SKILLS_PATH = ".agents/skills"

_PORTS = {"http": 80, "https": 443, "git": 9418}

McpServers = dict[str, dict[str, Any]]  # As in `.mcp.json`.


class Remote(msgspec.Struct, frozen=True):
    url: str
    ref: str = ""  # As written; empty for the default branch.
    secret: tuple[str, str] | None = None

    def route(self) -> pb.GitRoute:
        secret = pb.SecretKey(name=self.secret[0], key=self.secret[1]) if self.secret else None
        return pb.GitRoute(url=self.url, secret=secret)


class Revision(msgspec.Struct, frozen=True):
    commit: str  # Empty for a repository that has none yet.
    ref: str = ""  # In full; empty if a commit was asked for.


class Checkout(msgspec.Struct):
    remote: Remote
    folder: str = ""
    depth: int = 0
    revision: Revision | None = None


class SkillSource(msgspec.Struct):
    checkout: Checkout
    query: str


class Part(msgspec.Struct):
    """One binding, with absolute paths. The program in the sandbox reads it as JSON."""

    name: str
    path: str
    repositories: list[Checkout] = []
    files: dict[str, str] = {}
    skills_path: str = ""
    skills: list[SkillSource] = []
    mcp_servers: McpServers = {}
    commands: list[str] = []
    goal: str = ""

    def folders(self) -> list[str]:
        places = [self.path, self.skills_path or self.path, *(each.folder for each in self.repositories)]
        return places + [posixpath.dirname(file) for file in self.files]

    def checkouts(self) -> list[Checkout]:
        return self.repositories + [source.checkout for source in self.skills]


def part_for(binding: ax.WorkspaceRef, spec: ax.WorkspaceSpec) -> Part:
    """The plan for one binding, without what must be looked up in a registry."""
    path = binding_path(binding)

    def place(written: str) -> str:
        return clean_path(posixpath.join(path, written))

    def checkout(repo: ax.GitRepo) -> Checkout:
        secret = (repo.secret_key.name, repo.secret_key.key) if repo.HasField("secret_key") else None
        remote = Remote(repository_url(repo.repo), repo.branch, secret)
        return Checkout(remote, place(repository_dir(repo)), repo.depth)

    has_skills = spec.skills.path or spec.skills.registries
    return Part(
        name=binding.name,
        path=path,
        repositories=[checkout(repo) for repo in spec.git if repo.repo],
        files={place(file.path): file.content for file in spec.files},
        skills_path=place(spec.skills.path or DEFAULT_SKILLS_PATH) if has_skills else "",
        commands=list(spec.setup.commands),
        goal=binding.goal.strip(),
    )


def declared_servers(spec: ax.WorkspaceSpec) -> Iterator[ax.MCPServer]:
    """The MCP servers that the Workspace spells out itself."""
    listed = (server for registry in spec.mcp.registries for server in registry.servers)
    return (server for server in (*listed, *spec.mcp.servers) if server.endpoint or server.command)


def server_entry(server: ax.MCPServer) -> dict[str, Any]:
    if server.endpoint:
        is_sse = urlsplit(server.endpoint).path.rstrip("/").endswith("/sse")
        return {"type": "sse" if is_sse else "http", "url": server.endpoint}
    return {"type": "stdio", "command": server.command, "args": list(server.args)}


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def layers(parts: Iterable[Part]) -> list[str]:
    """The outermost folders that these parts fill. Each becomes a file layer."""
    folders = {folder for part in parts for folder in part.folders()}
    return sorted(f for f in folders if not any(is_within(f, other) for other in folders - {f}))


def groups(parts: Sequence[Part]) -> list[list[Part]]:
    """Group the parts that write to one folder, so that they are prepared together and in order."""
    every_layer = layers(parts)
    found: list[tuple[set[str], list[int]]] = []
    for index, part in enumerate(parts):
        touched = {layer for layer in every_layer for folder in part.folders() if is_within(folder, layer)}
        members = [index]
        for other in [group for group in found if group[0] & touched]:
            found.remove(other)
            touched, members = touched | other[0], members + other[1]
        found.append((touched, sorted(members)))
    return [[parts[index] for index in members] for members in sorted(members for _, members in found)]


def is_empty(parts: Sequence[Part]) -> bool:
    """Whether these parts need only empty folders."""
    bare = all(part == Part(part.name, part.path, skills_path=part.skills_path) for part in parts)
    return bare and {folder for part in parts for folder in part.folders()} == set(layers(parts))


def digest(*facts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:32]


def egress_rule(host: str, port: int) -> str:
    host = host.lower().removesuffix(".")
    return endpoint(host, port) if port else host


def url_rule(url: str) -> str:
    parts = urlsplit(url)
    return egress_rule(parts.hostname or "", parts.port or _PORTS[parts.scheme])


def clone_access(remotes: Iterable[Remote]) -> pb.Access:
    """Access to these repositories and nothing else."""
    access = pb.Access()
    for remote in dict.fromkeys(Remote(each.url, secret=each.secret) for each in remotes):
        if url_rule(remote.url) not in access.egress:
            access.egress.append(url_rule(remote.url))
        if remote.secret:
            access.repositories.append(remote.route())
    return access
