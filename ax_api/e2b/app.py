"""The ASGI application: the routes, each request's API key, and the reply to an error."""

from __future__ import annotations

from starlette.requests import Request
from starlette.routing import Router
from starlette.types import Message, Receive, Scope, Send

from ax_api.e2b import filesystem, hosts, listing, processes, sandboxes, snapshots, transfers
from ax_api.e2b.directory import Directory
from ax_api.e2b.templates.routes import Templates
from ax_api.e2b.web import State, error_reply, unsupported
from substrate.control.metrics.e2b_requests import E2BRequests

# For the metrics, by a word in the first two parts of a path. All else is about sandboxes.
_KINDS = {
    "process.Process": "commands",
    "filesystem.Filesystem": "files",
    "files": "files",
    "templates": "templates",
    "template-uploads": "templates",
}


class Application:
    def __init__(self, state: State, requests: E2BRequests) -> None:
        self._state, self._requests = state, requests
        self.request_state = {"shared": state, "directory": Directory(state)}
        parts = (processes, transfers, filesystem, sandboxes, listing, snapshots)
        routes = [route for part in parts for route in part.routes] + Templates().routes
        self._router = Router(routes, redirect_slashes=False, default=_refuse)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        replying = False
        kind = next((_KINDS[word] for word in scope["path"].split("/")[1:3] if word in _KINDS), "sandboxes")

        async def send_and_note(message: Message) -> None:
            nonlocal replying
            if not replying:
                self._requests.count(kind, message["status"])
            replying = True
            await send(message)

        scope["app"], scope["state"] = self, dict(self.request_state)
        request = Request(scope, receive)
        try:
            if hosts.target_of(request.headers):
                kind = "hosts"
                await hosts.forward(scope, receive, send_and_note)
                return
            if key := request.headers.get("x-api-key"):
                scope["client"] = await self._state.clients.get(key)
            await self._router(scope, receive, send_and_note)
        except Exception as error:
            response = error_reply(error)
            if not replying:  # Otherwise the connection is closed, so that a part cannot pass for the whole.
                await response(scope, receive, send_and_note)


async def _refuse(scope: Scope, receive: Receive, send: Send) -> None:
    raise unsupported(f"{scope['method']} {scope['path'][:200]}")
