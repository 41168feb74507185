"""Somewhere that requests come from: a pod, a node, or a machine outside the cluster."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass

from . import addresses

# A request fails only by this or by an error, so that a busy machine fails none.
PATIENCE = 10
# The A record of web.default.svc.cluster.local.
_QUESTION = bytes.fromhex("000101000001000000000000") + b"\3web\7default\3svc\7cluster\5local\0\0\1\0\1"


async def exchange(sock: socket.socket, request: bytes = b"?") -> bytes:
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(PATIENCE):
        await loop.sock_sendall(sock, request)
        if answer := await loop.sock_recv(sock, 1024):
            return answer
    raise ConnectionError("closed without an answer")


@dataclass
class Client:
    name: str
    make_socket: Callable[[str, str], socket.socket]

    async def connect(self, address: str, port: int, protocol: str = "tcp") -> socket.socket:
        sock = self.make_socket(address, protocol)
        sock.setblocking(False)
        try:
            async with asyncio.timeout(PATIENCE):
                await asyncio.get_running_loop().sock_connect(sock, (address, port))
        except BaseException:
            sock.close()
            raise
        return sock

    async def ask(self, address: str, port: int = 80, protocol: str = "tcp") -> tuple[str, str]:
        """The pod that answers, and the source address that it sees."""
        with await self.connect(address, port, protocol) as sock:
            pod, source = (await exchange(sock)).decode().split()
        return pod, source

    async def peek(self, address: str, port: int = 80) -> str:
        """The pod that answers, or the error. It gives up soon, for callers who try again."""
        try:
            async with asyncio.timeout(0.5):
                return (await self.ask(address, port))[0]
        except OSError as error:
            return repr(error)

    async def resolve_web(self) -> None:
        with await self.connect(addresses.DNS, 53, "udp") as sock:
            answer = await exchange(sock, _QUESTION)
        if not answer.endswith(socket.inet_aton(addresses.WEB[4])):
            raise ConnectionError(f"CoreDNS answered {answer!r}")

    async def get(self, address: str, port: int, path: str) -> tuple[int, str]:
        """The status and the whole response. The status is 0 if nothing answers."""
        try:
            with await self.connect(address, port) as sock:
                response = await exchange(sock, f"GET {path} HTTP/1.0\r\n\r\n".encode())
                async with asyncio.timeout(PATIENCE):
                    while more := await asyncio.get_running_loop().sock_recv(sock, 1 << 16):
                        response += more
        except OSError:
            return 0, ""
        return int(response.split()[1]), response.decode()
