"""Asks the kernel which TCP sockets listen on a port. Reading /proc/net/tcp takes over 10 ms."""

from __future__ import annotations

import os
import socket
import struct

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 4, 20
_DUMP_REQUEST, _ERROR, _DONE = 0x301, 2, 3
_LISTENING = 1 << 10
_HEADER = struct.Struct("IHHII")  # Its first two fields are the length and the type.
_REQUEST = struct.Struct("BBxxI2s46x")
_INODE = struct.Struct("68xI")


def listening_inodes(port: int) -> set[int]:
    inodes: set[int] = set()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        for family in (socket.AF_INET, socket.AF_INET6):
            request = _REQUEST.pack(family, socket.IPPROTO_TCP, _LISTENING, port.to_bytes(2, "big"))
            size = _HEADER.size + len(request)
            kernel.send(_HEADER.pack(size, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
            inodes |= _read_dump(kernel)
    return inodes


def _read_dump(kernel: socket.socket) -> set[int]:
    inodes: set[int] = set()
    rest = b""
    while True:
        rest = rest or kernel.recv(1 << 16)
        size, kind, *_ = _HEADER.unpack_from(rest)
        if kind in (_ERROR, _DONE):
            if code := -struct.unpack_from("i", rest, _HEADER.size)[0]:
                raise OSError(code, os.strerror(code))
            return inodes
        inodes.update(_INODE.unpack_from(rest, _HEADER.size))
        rest = rest[size:]
