"""The way out: a name server that hands out stand-in addresses, and listeners on those addresses.

A restore keeps sockets, but no added address, route, firewall rule or NAT entry. So each outward connection
is a plain local one, to a listener on the very address and port that the program asked for.
The host decides what is allowed; nothing here is a defence.
"""

from __future__ import annotations

import json
import os
import socket
import struct
from contextlib import suppress

from . import loop, packets, raw, sockets
from .channel import Channel, Request, Stream
from .flow import Reset

NAME_SERVER = "127.0.0.53"
FIRST_STAND_IN, STAND_INS = 0x7F400001, 1 << 16  # From 127.64.0.1.
MAX_WATCHED, MAX_PORTS = 128, 32
USUAL_PORTS = (80, 443)
IPT_SO_SET_REPLACE = 64
TCP_LISTEN = "0A"


class Destination:
    """A name's stand-in address, or an address literal, with a listener for each port in use."""

    def __init__(self, channel: Channel, host: str, address: str, watch: loop.Task | None) -> None:
        self.address = address
        self.listeners: dict[int, loop.Task] = {}
        self._channel, self._host, self._watch = channel, host, watch

    def listen(self, port: int) -> None:
        if port in self.listeners:
            return
        if len(self.listeners) >= MAX_PORTS:
            self.listeners.pop(next(iter(self.listeners))).cancel()
        request = {"op": "dial", "host": self._host, "port": port}
        with suppress(OSError):  # A server that does not share its port has it on every address.
            self.listeners[port] = sockets.listen(self._channel, self.address, port, request)

    def close(self) -> None:
        for task in filter(None, (self._watch, *self.listeners.values())):
            task.cancel()


class Network:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._addresses: dict[str, str] = {}
        self._watched: dict[str, Destination] = {}  # The least recently looked up comes first.
        self._literals: loop.Task | None = None
        channel.handlers["rules"] = self._take_rules

    def start(self, files: dict[str, str], literals: list[tuple[str, int]] | None) -> None:
        self._server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._server.bind((NAME_SERVER, 53))
        for path, text in (files | {"/etc/resolv.conf": f"nameserver {NAME_SERVER}\n"}).items():
            with suppress(IsADirectoryError, NotADirectoryError, FileExistsError):  # It can still run.
                _replace_file(path, text)
        loop.Task(self._serve_names())
        if literals is not None:
            self._expect_literals(literals)

    async def _take_rules(self, stream: Stream, request: Request) -> None:
        """Sent after an edit, and after a restore, which empties the firewall."""
        self._expect_literals(request["literals"])

    def _expect_literals(self, known: list[tuple[str, int]] | None) -> None:
        """None if no rule can match an address. The watch for them sees all of the sandbox's packets."""
        if self._literals:
            self._literals.cancel()
        self._literals = None if known is None else self._watch("0.0.0.0", "")
        for address, port in known or ():
            self._destination(address, address).listen(port)
        self._hold_back_refusals()

    def _watch(self, address: str, name: str) -> loop.Task:
        """Looks out for connections to ports that have no listener yet."""
        watch = raw.tcp_socket(address)

        async def keep_watch() -> None:
            with watch:
                while True:
                    await loop.readable(watch.fileno())
                    with suppress(OSError):
                        for _ in range(256):
                            if opening := packets.opening(watch.recv(packets.HEADERS_BYTES)):
                                self._catch(name, *opening)

        return loop.Task(keep_watch())

    def _catch(self, name: str, address: str, port: int, segment: bytes) -> None:
        """The firewall has held back the answer, so listen and then repeat the program's request."""
        if not name and address.startswith("127."):
            return
        destination = self._destination(name or address, address)
        if port not in destination.listeners:
            # One of the actor's own servers may have begun to take the connection.
            raw.send([packets.withdrawal(segment)], address, address)
            destination.listen(port)
            self._hold_back_refusals()
            if port in destination.listeners:
                raw.send([segment], address, address)

    def _destination(self, host: str, address: str) -> Destination:
        destination = self._watched.pop(host, None) or Destination(
            self.channel, host, address, None if host == address else self._watch(address, host)
        )
        self._watched[host] = destination
        if len(self._watched) > MAX_WATCHED:
            self._watched.pop(next(iter(self._watched))).close()
        return destination

    def _hold_back_refusals(self) -> None:
        listening = {each.address: list(each.listeners) for each in self._watched.values()}
        table = packets.firewall(listening, literals=self._literals is not None)
        with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as control:
            control.setsockopt(socket.IPPROTO_IP, IPT_SO_SET_REPLACE, table)

    async def _serve_names(self) -> None:
        while True:
            await loop.readable(self._server.fileno())
            with suppress(OSError, ValueError):
                message, asker = self._server.recvfrom(512)
                self._take(packets.Question(message), asker)

    def _take(self, question: packets.Question, asker: tuple[str, int]) -> None:
        def answer(code: int, address: str = "") -> None:
            with suppress(OSError):
                self._server.sendto(question.answer(code, address), asker)

        async def ask_host(stream: Stream, _: Request) -> None:
            reply = b""
            try:
                stream.end()
                while data := await stream.read():
                    reply += data
            except (Reset, loop.Cancelled):
                answer(packets.TRY_AGAIN)
                raise
            if ports := json.loads(reply)["ports"]:
                answer(packets.FOUND, self._admit(question.name, ports))
            else:
                answer(packets.NO_SUCH_NAME)

        if not question.wants_ipv4:
            answer(packets.FOUND)
        elif question.name.rpartition(".")[2] == "localhost" or question.name == socket.gethostname():
            answer(packets.FOUND, "127.0.0.1")  # For images with no /etc/hosts.
        elif not self.channel.open({"op": "lookup", "host": question.name}, ask_host):
            answer(packets.TRY_AGAIN)

    def _admit(self, name: str, ports: list[int]) -> str:
        """Port 0 stands for any."""
        destination = self._destination(name, self._stand_in(name))
        # The actor's own servers listen on this address too, and would get what is meant for the outside.
        for port in (*_wildcard_ports(), *(USUAL_PORTS if 0 in ports else ()), *filter(None, ports)):
            destination.listen(port)
        self._hold_back_refusals()
        return destination.address

    def _stand_in(self, name: str) -> str:
        if name not in self._addresses:
            address = socket.inet_ntoa(struct.pack("!I", FIRST_STAND_IN + len(self._addresses)))
            if len(self._addresses) >= STAND_INS:
                address = self._addresses.pop(
                    next(old for old in self._addresses if old not in self._watched)
                )
            self._addresses[name] = address
        return self._addresses[name]


def _wildcard_ports() -> list[int]:
    ports = []
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with open(table, "rb") as file:
            for row in file.read().decode().splitlines()[1:]:
                _, local, _, state, *_ = row.split()
                address, _, port = local.partition(":")
                if state == TCP_LISTEN and not int(address, 16):
                    ports.append(int(port, 16))
    return ports


def _replace_file(path: str, text: str) -> None:
    """In an image it may be missing, or a link to something that is."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with suppress(FileNotFoundError):
        os.unlink(path)
    with open(path, "wb") as file:
        file.write(text.encode())
