"""The client of one atespace."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from typing import IO, Any, Self, Unpack, cast

from substrate.client import arguments, calls, quotas, traces
from substrate.client.actor import Actor
from substrate.client.arguments import Duration, SpecOptions
from substrate.client.endpoint import Endpoint
from substrate.client.link import Link
from substrate.client.results import ActorInfo
from substrate.client.traces import TraceLine
from substrate.client.transport import Transport
from substrate.errors import InvalidArgument
from substrate.model.names import check_atespace, check_name
from substrate.proto import control_pb2 as pb

PAGE_SIZE = 500


class Client:
    """The asyncio client of one atespace. Awaiting it, or entering it, checks that the cluster answers."""

    def __init__(self, kind: type[Transport], endpoint: Endpoint, atespace: str) -> None:
        self.atespace = check_atespace(atespace)
        self.endpoint = endpoint
        self._transport = kind.acquire(endpoint)
        self._closed = False

    def __repr__(self) -> str:
        return f"<Client of {self.atespace} at {self.endpoint.server}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (type(self._transport), self.endpoint, self.atespace)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            await self.cluster()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections, unless another client shares them. Actors are not touched."""
        if not self._closed:
            self._closed = True
            await self._transport.release()

    async def cluster(self) -> pb.Cluster:
        return await self._transport.handshake()

    async def workers(self) -> list[pb.Worker]:
        return list((await self._transport.call("ListWorkers", pb.Empty())).workers)

    async def create_template(
        self,
        name: str,
        *,
        golden: bool = False,
        labels: Mapping[str, str] | None = None,
        ttl: Duration | None = None,
        **options: Unpack[SpecOptions],
    ) -> pb.Template:
        """Define a template; safe to repeat. With `golden`, its actors start from one booted snapshot."""
        template = pb.Template(
            atespace=self.atespace,
            name=_name(name),
            spec=arguments.actor_spec(options),
            golden=golden,
            labels=arguments.labels(labels),
            ttl=arguments.seconds(ttl, "ttl"),
        )
        return cast(pb.Template, await self._transport.call("CreateTemplate", template))

    async def templates(self) -> list[pb.Template]:
        return list((await self._transport.call("ListTemplates", self._listing())).templates)

    async def template(self, name: str) -> pb.Template:
        return cast(pb.Template, await self._transport.call("GetTemplate", self._ref(name)))

    async def delete_template(self, name: str) -> None:
        await self._transport.call("DeleteTemplate", self._ref(name))

    async def images(self) -> list[pb.Image]:
        """The atespace's named images. Each one's reference is `ax.internal/` and its `name`."""
        return list((await self._transport.call("ListImages", self._listing())).images)

    async def image(self, name: str) -> pb.Image:
        """The atespace's image of this `NAME[:TAG]`."""
        ref = pb.Ref(atespace=self.atespace, name=arguments.text(name, "name"))
        return cast(pb.Image, await self._transport.call("GetImage", ref))

    async def pull_image(self, reference: str, name: str | None = None) -> pb.Image:
        """Get any image into the store if it is not there. With a `NAME[:TAG]`, give it that name too."""
        request = pb.PutImageRequest(
            atespace=self.atespace,
            base=arguments.text(reference, "reference"),
            name=arguments.text(name or "", "name"),
        )
        return cast(pb.Image, await self._transport.call("PutImage", request))

    async def build(
        self,
        context: arguments.Text,
        tag: str,
        *,
        dockerfile: arguments.Text | IO[bytes] | IO[str] | None = None,
        args: Mapping[str, str] | None = None,
        target: str | None = None,
        egress: Sequence[str] | None = None,
        on_output: Callable[[bytes], object] | None = None,
        secrets: Mapping[str, str | bytes] | None = None,
        memory: int | str | None = None,
        no_cache: bool = False,
    ) -> str:
        """Build a Dockerfile in sandboxes, with the folder `context`. Returns the image's reference."""
        from substrate.client.build.builder import Builder  # Late, since few programs build.

        builder = Builder(
            self._transport, self.atespace, egress=egress, memory=memory, secrets=secrets, on_output=on_output
        )
        return await builder.build(context, tag, dockerfile, args, target, no_cache=no_cache)

    async def delete_image(self, name: str) -> None:
        """Remove a `NAME[:TAG]`. Actors and templates that were made from the image keep it."""
        ref = pb.Ref(atespace=self.atespace, name=arguments.text(name, "name"))
        await self._transport.call("DeleteImage", ref)

    async def create(
        self,
        name: str | None = None,
        *,
        template: str | None = None,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
        ttl: Duration | None = None,
        on_expiry: str = "delete",
        **options: Unpack[SpecOptions],
    ) -> Actor:
        """Create an actor: only a record until something wakes it. Options override the template's."""
        request = pb.CreateActorRequest(
            atespace=self.atespace,
            name="" if name is None else _name(name),
            template="" if template is None else _name(template, "template"),
            spec=arguments.actor_spec(options),
            labels=arguments.labels(labels),
            ttl=arguments.seconds(ttl, "ttl"),
            annotations=arguments.annotation_map(annotations),
            suspend_at_expiry=arguments.suspends(on_expiry),
        )
        return self._handle(await self._transport.call("CreateActor", request))

    async def spawn(
        self,
        cls: type,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        seed: int | None = None,
        durable: bool = False,
        timeout: Duration | None = None,
        env: Mapping[str, str] | None = None,
        memory: int | str | None = None,
        priority: int | None = None,
        labels: Mapping[str, str] | None = None,
        ttl: Duration | None = None,
    ) -> Actor:
        """Make `cls(*args, **kwargs)` an actor, and store it. If the constructor raises, so does this."""
        spec = arguments.actor_spec({"env": env, "memory": memory, "priority": priority})
        request = pb.SpawnRequest(
            atespace=self.atespace,
            name="" if name is None else _name(name),
            python=calls.pack_code(cls),
            arguments=calls.pack_arguments(args, {} if kwargs is None else kwargs),
            env=spec.env,
            memory=spec.memory,
            priority=spec.priority,
            labels=arguments.labels(labels),
            ttl=arguments.seconds(ttl, "ttl"),
            seed=None if seed is None else calls.seed(seed),
            timeout=arguments.seconds(timeout, "timeout"),
        )
        request.python.durable = durable
        spawned: pb.SpawnResponse = await self._transport.call("Spawn", request)
        calls.unpack(spawned.result)
        return self._handle(spawned.actor)

    async def get(self, name: str) -> Actor:
        return self._handle(await self._transport.call("GetActor", self._ref(name)))

    async def actors(self, labels: Mapping[str, str] | None = None) -> list[Actor]:
        """Every actor that has all these labels."""
        request = self._listing(labels)
        request.page_size = PAGE_SIZE
        found: dict[str, Actor] = {}
        while True:
            page: pb.ActorList = await self._transport.call("ListActors", request)
            found |= {actor.id: self._handle(actor) for actor in page.actors}
            if not page.next_page_token:
                return list(found.values())
            request.page_token = page.next_page_token

    async def list_page(
        self, labels: Mapping[str, str] | None = None, token: str = "", *, all_atespaces: bool = False
    ) -> tuple[list[ActorInfo], str]:
        """Some actors that have all these labels, by name and without their specs, and the next `token`."""
        request = self._listing(labels)
        request.atespace = "*" if all_atespaces else self.atespace
        request.page_size, request.page_token = PAGE_SIZE, arguments.text(token, "token")
        page: pb.ActorList = await self._transport.call("ListActors", request)
        return [ActorInfo.of(actor) for actor in page.actors], page.next_page_token

    async def delete_actors(self, labels: Mapping[str, str]) -> int:
        """Delete every actor that has all these labels, and say how many there were."""
        if not labels:
            raise InvalidArgument("delete_actors needs at least one label")
        deleted: pb.Count = await self._transport.call("DeleteActors", self._listing(labels))
        return deleted.count

    async def put_secret(
        self, name: str, data: Mapping[str, str | bytes], *, replace: bool = True
    ) -> pb.SecretInfo:
        if not isinstance(data, Mapping) or not all(isinstance(each, str | bytes) for each in data.values()):
            raise InvalidArgument("a secret's data must be a dict of strings or bytes")
        values = {key: value.encode() if isinstance(value, str) else value for key, value in data.items()}
        secret = pb.Secret(atespace=self.atespace, name=_name(name), data=values, replace=replace)
        return cast(pb.SecretInfo, await self._transport.call("PutSecret", secret))

    async def secrets(self) -> list[pb.SecretInfo]:
        """The names and keys of the secrets. Values never come back."""
        return list((await self._transport.call("ListSecrets", self._listing())).secrets)

    async def delete_secret(self, name: str) -> None:
        await self._transport.call("DeleteSecret", self._ref(name))

    def trace(self, name: str, *, follow: bool = False, after: int = 0) -> AsyncGenerator[TraceLine, None]:
        """The lines of the trace of a Task or traced actor, even a deleted one. `after` is a `seq`."""
        after = arguments.whole_number(after, "after", least=0, most=2**62)
        return traces.read(
            self._transport, pb.TraceRequest(actor=self._ref(name), follow=follow, after=after)
        )

    async def set_quota(self, **limits: Unpack[quotas.Limits]) -> pb.Quota:
        """Change the limits that are given; None removes one. It needs a token for the whole cluster."""
        request = pb.Quota(atespace=self.atespace, limits=quotas.amounts(limits))
        return cast(pb.Quota, await self._transport.call("SetQuota", request))

    async def quota(self) -> pb.Quota | None:
        """The atespace's `limits`, and what it has `used`. None if it has no quota."""
        found: pb.QuotaList = await self._transport.call("ListQuotas", self._listing())
        return found.quotas[0] if found.quotas else None

    async def usage(
        self, labels: Mapping[str, str] | None = None, *, by: Sequence[str] = ()
    ) -> list[pb.TokenTotal]:
        """The tokens used so far under all these labels, for each Model and each value of the labels `by`."""
        request, keys, totals = self._listing(labels), arguments.texts(by, "by"), list[pb.TokenTotal]()
        while True:
            page: pb.TokenTotalList = await self._transport.call("ListUsage", request)
            totals += page.totals
            if not page.next_page_token:
                return quotas.summed(totals, keys)
            request.page_token = page.next_page_token

    def _handle(self, actor: pb.Actor) -> Actor:
        return Actor(Link.to(self._transport, actor))

    def _ref(self, name: str) -> pb.Ref:
        return pb.Ref(atespace=self.atespace, name=_name(name))

    def _listing(self, labels: Mapping[str, str] | None = None) -> pb.ListRequest:
        return pb.ListRequest(atespace=self.atespace, labels=arguments.labels(labels))


def _name(name: str, what: str = "name") -> str:
    return check_name(arguments.text(name, what), what)
