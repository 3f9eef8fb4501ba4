"""Says who is at the other end of a connection on loopback, which every account and web page of a machine can reach."""

import contextlib
import errno
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import psutil

Address = Sequence[Any]
"""A host and a port, as `socket` gives them."""

# From Linux's sock_diag(7).
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_NLMSG_ERROR = 2
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBxxI4s16s16sI8s")
_REPLY = struct.Struct("=4x4s44x12xII")
_ALL_STATES = 0xFFFFFFFF
_NO_COOKIE = b"\xff" * 8

_recent_client = [os.getpid()]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def names_this_machine(host_header: str) -> bool:
    """Another name would be a website's own, pointed at this machine. Any port will do: a tunnel may change it."""
    try:
        return "@" not in host_header and is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


def is_foreign_origin(origin: str | None, host_header: str) -> bool:
    """Whether a browser sent the request for a page that came from somewhere else."""
    return origin is not None and origin.partition("://")[2].lower() != host_header.lower()


def is_own_account(client: Address, server: Address) -> bool:
    """Whether the client's end of an open connection on loopback belongs to the account that runs this process."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Some sandboxes' kernels have no sock_diag.
            return owner_by_kernel(client, server) == os.geteuid()
    return held_by_own_process(client, server)


def owner_by_kernel(client: Address, server: Address) -> int | None:
    """The user id of the client's socket, or None if it has been closed. It is one look-up, however many are open."""
    family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
    ports = struct.pack("!HH", client[1], server[1])
    hosts = [socket.inet_pton(family, end[0]) for end in (client, server)]
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ALL_STATES, ports, *hosts, 0, _NO_COOKIE)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.sendto(header + request, (0, 0))
        reply = kernel.recv(8192)
    if _HEADER.unpack_from(reply)[1] == _NLMSG_ERROR:
        # A kernel without the module for TCP answers as it does for a socket that is gone.
        raise OSError(errno.ENOENT, "The kernel did not find the socket.")
    found_ports, user, inode = _REPLY.unpack_from(reply, _HEADER.size)
    # A closed socket lingers without an inode, as if it were root's. Other ports are those of a listener.
    return user if inode and found_ports == ports else None


def held_by_own_process(client: Address, server: Address) -> bool:
    """Whether one of this account's processes holds the connection.

    It is the plain twin of `owner_by_kernel`, for any system. It asks each process, first the one last found.
    """
    ends = tuple(client[:2]), tuple(server[:2])
    for pid in (*_recent_client, *psutil.pids()):
        with contextlib.suppress(psutil.Error):  # It has ended, or is another account's.
            process = psutil.Process(pid)
            if process.uids().effective != os.geteuid():
                continue
            if any((each.laddr, each.raddr) == ends for each in process.net_connections("tcp")):
                _recent_client[0] = pid
                return True
    return False
