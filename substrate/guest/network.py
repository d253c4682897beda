"""The way out: a name server that hands out stand-in addresses, and listeners on those addresses.

A restore keeps sockets, but no added address, route, firewall rule or NAT entry. So each outward connection
is a plain one inside 127.0.0.0/8, to a listener on the very address and port that the program asked for.
The host decides what is allowed; nothing here is a defence.
"""

from __future__ import annotations

import json
import os
import socket
import struct
from contextlib import suppress

from . import loop, packets, sockets
from .channel import Channel, Request, Stream
from .flow import Reset

NAME_SERVER = "127.0.0.53"
FIRST_STAND_IN, STAND_INS = 0x7F400001, 1 << 16  # From 127.64.0.1.
MAX_WATCHED, MAX_PORTS = 128, 32
USUAL_PORTS = (80, 443)
IPT_SO_SET_REPLACE = 64
TCP_LISTEN = "0A"


class Destination:
    """One name's stand-in address: a listener for each port in use, and a watch for any other port."""

    def __init__(self, network: Network, name: str, address: str) -> None:
        self.name, self.address = name, address
        self.listeners: dict[int, loop.Task] = {}
        self._network = network
        self._watch = socket.socket(
            socket.AF_INET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.IPPROTO_TCP
        )
        self._watch.bind((address, 0))
        self._watching = loop.Task(self._keep_watch())

    def listen(self, port: int) -> None:
        if port in self.listeners:
            return
        if len(self.listeners) >= MAX_PORTS:
            self.listeners.pop(next(iter(self.listeners))).cancel()
        request = {"op": "dial", "host": self.name, "port": port}
        with suppress(OSError):  # A server that does not share its port has it on every address.
            self.listeners[port] = sockets.listen(self._network.channel, self.address, port, request)

    def close(self) -> None:
        for task in (self._watching, *self.listeners.values()):
            task.cancel()

    async def _keep_watch(self) -> None:
        with self._watch:
            while True:
                await loop.readable(self._watch.fileno())
                with suppress(OSError):
                    for _ in range(256):
                        self._consider(self._watch.recv(packets.HEADERS_BYTES))

    def _consider(self, packet: bytes) -> None:
        """The firewall has held back the refusal, so listen and then repeat the program's request."""
        if (opening := packets.opening(packet)) and opening[0] not in self.listeners:
            port, segment = opening
            self.listen(port)
            self._network.hold_back_refusals()
            if port in self.listeners:
                self._watch.sendto(segment, (self.address, 0))


class Network:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._addresses: dict[str, str] = {}
        self._watched: dict[str, Destination] = {}  # The least recently looked up comes first.
        channel.handlers["restored"] = self._restored

    def start(self, files: dict[str, str]) -> None:
        self._server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._server.bind((NAME_SERVER, 53))
        for path, text in (files | {"/etc/resolv.conf": f"nameserver {NAME_SERVER}\n"}).items():
            with suppress(IsADirectoryError, NotADirectoryError, FileExistsError):  # It can still run.
                _replace_file(path, text)
        loop.Task(self._serve_names())

    async def _restored(self, stream: Stream, request: Request) -> None:
        if self._watched:
            self.hold_back_refusals()

    def hold_back_refusals(self) -> None:
        table = packets.firewall({each.address: list(each.listeners) for each in self._watched.values()})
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
        destination = self._watched.pop(name, None) or Destination(self, name, self._stand_in(name))
        self._watched[name] = destination
        if len(self._watched) > MAX_WATCHED:
            self._watched.pop(next(iter(self._watched))).close()
        # The actor's own servers listen on this address too, and would get what is meant for the outside.
        for port in (*_wildcard_ports(), *(USUAL_PORTS if 0 in ports else ()), *filter(None, ports)):
            destination.listen(port)
        self.hold_back_refusals()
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
