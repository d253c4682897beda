"""Carries HTTP, WebSocket and gRPC requests to actors, and holds them while the actors wake."""

from substrate.router.router import Router
from substrate.router.serve import Handler, HttpRequest, HttpResponse, serve_http

__all__ = ["Handler", "HttpRequest", "HttpResponse", "Router", "serve_http"]
