"""Claims the port before the model loads, and opens it only when there is something to answer with."""

import errno
import ipaddress
import socket
from typing import Any

from jaxinfer.errors import UsageError
from jaxinfer.serve import limits


def claim_port(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"--host {host!r} is not an address of this machine ({error}).") from None
    family, kind, protocol, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
    try:
        listener = socket.socket(family, kind, protocol)
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}: {error.strerror}. Choose another --host.") from None
    try:
        _bind(listener, address)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise UsageError(f"Port {port} is already in use on {host}. Choose another with --port.") from None
        raise UsageError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from None
    return listener


def start_listening(listener: socket.socket) -> None:
    _allow_reuse(listener, True)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # connections inherit it: one whose client reads nothing is dropped
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * limits.STALLED_CLIENT_SECONDS)
    try:
        listener.listen(limits.MAX_OPEN_SEQUENCES)
    except OSError as error:
        raise UsageError(f"Cannot listen on {url_of(listener)}: {error.strerror}. Choose another --port.") from None


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def _bind(listener: socket.socket, address: tuple[Any, ...]) -> None:
    """Reuse is a last resort, since it lets a second server bind the same port until this one listens."""
    try:
        listener.bind(address)
    except OSError:
        _allow_reuse(listener, True)  # the last run's closed connections may linger on the port
        listener.bind(address)
        _allow_reuse(listener, False)


def _allow_reuse(listener: socket.socket, allowed: bool) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, allowed)
