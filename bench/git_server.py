"""Git repositories behind smart HTTP on loopback, for sandboxes to clone."""

from __future__ import annotations

import base64
import os
import subprocess
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_ENVIRON = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


class GitServer(ThreadingHTTPServer):
    def __init__(self, root: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.tokens: dict[str, str] = {}  # For the repositories that are private.
        self.speaks_version_2 = True
        self.packs_sent: list[str] = []  # The repository of each fetch.

    def url(self, name: str, host: str = "host.ax.internal") -> str:
        return f"http://{host}:{self.server_port}/{name}"

    def git(self, name: str, *arguments: str) -> str:
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
        return subprocess.check_output(command, cwd=self.root / name, env=_ENVIRON, text=True).strip()

    def commit(self, name: str, files: Mapping[str, str]) -> str:
        """Returns the commit's id. A new repository's default branch is `trunk`."""
        folder = self.root / name
        if not folder.exists():
            folder.mkdir()
            self.git(name, "init", "--quiet", "--initial-branch=trunk")
            self.git(name, "config", "gc.auto", "0")
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        self.git(name, "add", "--all")
        self.git(name, "commit", "--quiet", "--allow-empty", "--message=change")
        return self.git(name, "rev-parse", "HEAD")


class _Handler(BaseHTTPRequestHandler):
    server: GitServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        name = path.split("/")[1]
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if name in self.server.tokens and self.server.tokens[name] not in self._credential():
            self._reply(401, {"WWW-Authenticate": "Basic"}, b"")
            return
        request = {
            "GIT_PROJECT_ROOT": str(self.server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("content-type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("content-encoding", ""),
            "GIT_PROTOCOL": self.headers.get("git-protocol", "") if self.server.speaks_version_2 else "",
        }
        done = subprocess.run(
            ["git", "http-backend"], input=body, env=_ENVIRON | request, capture_output=True
        )
        head, _, content = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        if b"PACK\0\0\0" in content or b"packfile\n" in content:
            self.server.packs_sent.append(name)
        self._reply(int(headers.pop("Status", "200")[:3]), headers, content)

    do_POST = do_GET

    def _credential(self) -> list[str]:
        scheme, _, value = self.headers.get("authorization", "").partition(" ")
        return base64.b64decode(value).decode().split(":") if scheme == "Basic" else [value]

    def _reply(self, status: int, headers: Mapping[str, str], content: bytes) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(content))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def git_server(root: Path) -> Iterator[GitServer]:
    with GitServer(root) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
