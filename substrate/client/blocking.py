"""The synchronous client: the asynchronous one on a transport that blocks, with no event loop."""

from __future__ import annotations

import functools
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from substrate.client import actor, calls, client, fanout, process, shell, watching
from substrate.client.arguments import Duration
from substrate.client.endpoint import Endpoint
from substrate.client.link import Link
from substrate.client.results import Item, Value
from substrate.client.transport import BlockingTransport, finish, iterate
from substrate.model.names import DEFAULT_ATESPACE

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


def _adapted(
    method: Callable[Concatenate[Any, P], T], convert: Callable[[T], U]
) -> Callable[Concatenate[Any, P], U]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> U:
        return convert(method(self._inner, *args, **kwargs))

    return call


def _blocking(method: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    return _adapted(method, finish)


@contextmanager
def _entered(manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
    value = finish(manager.__aenter__())
    try:
        yield value
    except BaseException as error:
        if not finish(manager.__aexit__(type(error), error, error.__traceback__)):
            raise
    else:
        finish(manager.__aexit__(None, None, None))


def _one_actor(work: Awaitable[actor.Actor]) -> Actor:
    return Actor(finish(work)._link)


def _many_actors(work: Awaitable[list[actor.Actor]]) -> list[Actor]:
    return [Actor(handle._link) for handle in finish(work)]


class Process:
    __doc__ = process.Process.__doc__

    def __init__(self, inner: process.Process) -> None:
        self._inner = inner
        self.id = inner.id

    __repr__ = _adapted(process.Process.__repr__, str)
    read = _blocking(process.Process.read)
    wait = _blocking(process.Process.wait)
    write = _blocking(process.Process.write)
    signal = _blocking(process.Process.signal)
    consume = _adapted(process.Process.consume, iterate)
    resize = _blocking(process.Process.resize)


class Watcher:
    __doc__ = watching.Watcher.__doc__

    def __init__(self, inner: watching.Watcher) -> None:
        self._inner = inner
        self.id = inner.id

    changes = _blocking(watching.Watcher.changes)
    stop = _blocking(watching.Watcher.stop)


class Shell:
    __doc__ = shell.Shell.__doc__

    def __init__(self, inner: shell.Shell) -> None:
        self._inner = inner
        self.name = inner.name

    __repr__ = _adapted(shell.Shell.__repr__, str)
    run = _blocking(shell.Shell.run)
    close = _blocking(shell.Shell.close)


class Actor(actor.Identity):
    __doc__ = actor.Actor.__doc__

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._inner = actor.Actor(link)
        send = self._inner._send_call
        # Unpacked out here, since a coroutine cannot raise a method's StopIteration.
        self.call = calls.Methods(lambda request: calls.unpack(finish(send(request))))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        finish(self._inner.__aexit__())

    info = _blocking(actor.Actor.info)
    events = _blocking(actor.Actor.events)
    suspend = _blocking(actor.Actor.suspend)
    resume = _blocking(actor.Actor.resume)
    delete = _blocking(actor.Actor.delete)
    logs = _blocking(actor.Actor.logs)
    follow_logs = _adapted(actor.Actor.follow_logs, iterate)
    trace = _blocking(actor.Actor.trace)
    checkpoint = _blocking(actor.Actor.checkpoint)
    rollback = _blocking(actor.Actor.rollback)
    drop_checkpoint = _blocking(actor.Actor.drop_checkpoint)
    fork = _adapted(actor.Actor.fork, _many_actors)
    request = _blocking(actor.Actor.request)
    stream = _adapted(actor.Actor.stream, _entered)
    exec = _blocking(actor.Actor.exec)
    start = _adapted(actor.Actor.start, lambda work: Process(finish(work)))
    process = _adapted(actor.Actor.process, Process)
    shell = _adapted(actor.Actor.shell, Shell)
    read_file = _blocking(actor.Actor.read_file)
    write_file = _blocking(actor.Actor.write_file)
    stat = _blocking(actor.Actor.stat)
    list_files = _blocking(actor.Actor.list_files)
    make_folder = _blocking(actor.Actor.make_folder)
    move = _blocking(actor.Actor.move)
    remove = _blocking(actor.Actor.remove)
    set_ttl = _blocking(actor.Actor.set_ttl)
    set_egress = _blocking(actor.Actor.set_egress)
    annotate = _blocking(actor.Actor.annotate)
    unless_suspended = _adapted(actor.Actor.unless_suspended, lambda handle: Actor(handle._link))
    usage = _blocking(actor.Actor.usage)
    launch = _adapted(actor.Actor.launch, iterate)
    processes = _blocking(actor.Actor.processes)
    read_chunks = _adapted(actor.Actor.read_chunks, iterate)
    watch = _adapted(actor.Actor.watch, iterate)
    start_watcher = _adapted(actor.Actor.start_watcher, lambda work: Watcher(finish(work)))
    watcher = _adapted(actor.Actor.watcher, Watcher)
    url = _blocking(actor.Actor.url)
    save_template = _blocking(actor.Actor.save_template)
    upload = _blocking(actor.Actor.upload)
    download = _blocking(actor.Actor.download)

    def map(
        self,
        function: Callable[[Actor, Item], Value],
        items: Iterable[Item],
        *,
        concurrency: int = fanout.DEFAULT_CONCURRENCY,
        ttl: Duration | None = None,
        seeds: Iterable[int] | None = None,
    ) -> fanout.Outcomes[Item, Value]:
        """Call `function(child, item)` in threads, on a fork for each item. Yields as they finish."""
        forks = fanout.Forks(self._link, items, concurrency, ttl, seeds)
        return fanout.Outcomes(forks, lambda child, item: function(Actor(child), item))


class Client:
    """The client of one atespace. Any number of threads may share it and its handles."""

    def __init__(self, endpoint: Endpoint, atespace: str = DEFAULT_ATESPACE) -> None:
        self._inner = finish(client.Client(BlockingTransport, endpoint, atespace))
        self.endpoint = endpoint
        self.atespace = self._inner.atespace

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    __repr__ = _adapted(client.Client.__repr__, str)
    close = _blocking(client.Client.close)
    cluster = _blocking(client.Client.cluster)
    workers = _blocking(client.Client.workers)
    create_template = _blocking(client.Client.create_template)
    templates = _blocking(client.Client.templates)
    template = _blocking(client.Client.template)
    list_page = _blocking(client.Client.list_page)
    delete_template = _blocking(client.Client.delete_template)
    images = _blocking(client.Client.images)
    image = _blocking(client.Client.image)
    pull_image = _blocking(client.Client.pull_image)
    build = _blocking(client.Client.build)
    delete_image = _blocking(client.Client.delete_image)
    create = _adapted(client.Client.create, _one_actor)
    spawn = _adapted(client.Client.spawn, _one_actor)
    get = _adapted(client.Client.get, _one_actor)
    actors = _adapted(client.Client.actors, _many_actors)
    delete_actors = _blocking(client.Client.delete_actors)
    put_secret = _blocking(client.Client.put_secret)
    secrets = _blocking(client.Client.secrets)
    delete_secret = _blocking(client.Client.delete_secret)
    trace = _adapted(client.Client.trace, iterate)
    set_quota = _blocking(client.Client.set_quota)
    quota = _blocking(client.Client.quota)
    usage = _blocking(client.Client.usage)


def connect(
    server: str | None = None,
    *,
    token: str | None = None,
    atespace: str = DEFAULT_ATESPACE,
    home: str | os.PathLike[str] | None = None,
) -> Client:
    """A client of a running cluster: by default `AX_SERVER`, or else the one in `AX_HOME`."""
    return Client(Endpoint.find(server, token, home), atespace)
