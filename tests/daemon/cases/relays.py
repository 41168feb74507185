"""What may stand between a daemon and the API server: a TLS front with a certificate of our choice, and proxies."""

import asyncio
import base64
import json
import socket
import ssl
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from netlab import Json
from netlab.addresses import API_ADDRESS
from netlab.api import PORT

from .node import Node

Greeting = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

# What a proxy asks for, and how a URL writes it.
LOGIN, LOGIN_IN_URL = (b"me", b"p@ss"), "me:p%40ss"
SERVER = "subjectAltName=IP:127.0.0.1,DNS:front.test\nextendedKeyUsage=serverAuth"
AUTHORITY = "basicConstraints=critical,CA:TRUE"


class Certificates:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def issue(self, name: str, signer: str, extensions: str, days: int = 2) -> None:
        """Makes NAME.crt, which is X.509 v1 if it has no extensions, and NAME.key, with its parameters in front."""
        (self.folder / "extensions").write_text(extensions)
        signing = f"-key {name}.key" if signer == name else f"-CA {signer}.crt -CAkey {signer}.key"
        self.openssl(f"ecparam -genkey -name prime256v1 -out {name}.key")
        self.openssl(f"req -new -key {name}.key -subj /CN={name} -out request")
        options = "-extfile extensions" if extensions else ""
        self.openssl(f"x509 -req -in request {signing} -days {days} -out {name}.crt {options}")

    def openssl(self, line: str) -> str:
        done = subprocess.run(["openssl", *line.split()], cwd=self.folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def serving(self, name: str, client_authority: str = "") -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.folder / f"{name}.crt", self.folder / f"{name}.key")
        if client_authority:
            context.load_verify_locations(self.folder / f"{client_authority}.crt")
            context.verify_mode = ssl.CERT_REQUIRED
        return context


def kubeconfig(node: Node, cluster: Json, user: Json | None = None) -> str:
    """Writes the lab's with more fields, beside the node's certificates. Returns the setting that names it."""
    config = json.loads(node.cluster.kubeconfig.read_text())
    config["clusters"][0]["cluster"] |= cluster
    config["users"][0]["user"] |= user or {}
    path = node.folder / f"kubeconfig-{len(node.proxies)}"
    path.write_text(json.dumps(config))
    return f"clientConnection.kubeconfig={path}"


async def http_tunnel(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    head = await reader.readuntil(b"\r\n\r\n")
    assert head.startswith(f"CONNECT api.test:{PORT} ".encode()) and base64.b64encode(b":".join(LOGIN)) in head
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")


async def socks5(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    async def counted(skipped: int) -> bytes:
        return await reader.readexactly((await reader.readexactly(skipped + 1))[-1])

    assert 2 in await counted(1)  # the method that has a password
    writer.write(b"\5\2")
    assert (await counted(1), await counted(0)) == LOGIN
    writer.write(b"\1\0")
    assert (await counted(4), await reader.readexactly(2)) == (b"api.test", PORT.to_bytes(2))
    writer.write(b"\5\0\0\1" + bytes(6))


@dataclass
class Relay:
    address: str = ""
    connections: int = 0


@asynccontextmanager
async def relay(node: Node, tls: ssl.SSLContext | None, greet: Greeting | None = None) -> AsyncIterator[Relay]:
    """Listens on the node's loopback. With a greeting it is a proxy, and without one it ends the client's TLS."""
    state, writers = Relay(), []
    trust = ssl.create_default_context(cafile=node.cluster.kubeconfig.with_name("apiserver.crt"))

    async def pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await source.read(65536):
                sink.write(data)
        sink.transport.abort()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        state.connections += 1
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            if greet:
                await greet(reader, writer)
            onward = node.space.socket(API_ADDRESS, "tcp")
            onward.connect((API_ADDRESS, PORT))
            secure = {} if greet else {"ssl": trust, "server_hostname": API_ADDRESS}
            far_reader, far_writer = await asyncio.open_connection(sock=onward, **secure)  # type: ignore[arg-type]
            writers.extend([writer, far_writer])
            await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    listener: socket.socket = node.space.socket("127.0.0.1", "tcp")
    listener.bind(("127.0.0.1", 0))
    state.address = f"127.0.0.1:{listener.getsockname()[1]}"
    server = await asyncio.start_server(serve, sock=listener, ssl=tls)
    try:
        yield state
    finally:
        server.close()
        for writer in writers:
            writer.transport.abort()
