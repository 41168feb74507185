"""Clients that never stop, and a load balancer's health checks."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from functools import partial

from cases.node import eventually
from netlab.addresses import FAMILIES
from netlab.netns import Namespace

from .addresses import EAST, EAST_HEALTH_PORT, EAST_NODE_PORT, WEB, WEB_NODE_PORT
from .client import Client, exchange
from .cluster import Cluster

PAUSE = 0.05  # between two requests of one kind
CHECK_PAUSE = 0.025

Request = Callable[[], Awaitable[object]]


@dataclass
class Tally:
    requests: int = 0
    failures: list[str] = field(default_factory=list)
    # The longest time between two right answers of a health-check port that failed in between.
    dark_seconds: float = 0
    # The most checks that failed in a row. Unlike the time, it does not grow when the whole machine stalls.
    dark_checks: int = 0


class Load:
    def __init__(self, cluster: Cluster, pod_spaces: list[Namespace]) -> None:
        self._nodes = cluster.nodes
        self.outside = Client("outside", cluster.outside.socket)
        self.hosts = [Client(node.name, partial(node.sockets.socket, node.space)) for node in cluster.nodes]
        self.pods = [
            Client(f"a pod on {node.name}", partial(node.sockets.socket, space))
            for node, space in zip(cluster.nodes, pod_spaces, strict=True)
        ]
        self._tally = Tally()
        self._tasks: list[asyncio.Task[None]] = []
        # For each task, when it last began something that has ended: a request, or a health check that passed.
        self._progress: dict[str, float] = {}

    async def start(self) -> None:
        first, second, third = self._nodes
        outside = self.outside
        requests: dict[str, Request] = {
            "n2 to a cluster IP": partial(self.hosts[1].ask, WEB[4]),
            "DNS": self.pods[0].resolve_web,
            "UDP to a Local node port": partial(outside.ask, first.addresses[6], EAST_NODE_PORT, "udp"),
            "outside to a Local node port": partial(outside.ask, first.addresses[4], EAST_NODE_PORT),
            "outside to n2's node port": partial(outside.ask, second.addresses[6], WEB_NODE_PORT),
            "outside to n3's node port": partial(outside.ask, third.addresses[4], WEB_NODE_PORT),
        }
        for pod, family in zip(self.pods, (4, 4, 6), strict=True):
            requests[f"{pod.name} to a cluster IP"] = partial(pod.ask, WEB[family])
        for request in requests.values():
            await eventually(partial(_failure, request), None)

        held = [(outside, first.addresses[4], EAST_NODE_PORT), (self.pods[0], EAST[4], 80), (self.pods[2], EAST[6], 80)]
        for client, address, port in held:
            for protocol in ("tcp", "udp"):
                await eventually(partial(_failure, partial(client.ask, address, port, protocol)), None)
                sock = await client.connect(address, port, protocol)
                requests[f"held {protocol} from {client.name}"] = partial(exchange, sock)
        for name, request in requests.items():
            self._spawn(name, self._repeat(name, request))

        for node in self._nodes:
            # Only the first node has a pod of the Service.
            checks = [(family, EAST_HEALTH_PORT, 200) for family in FAMILIES] if node is first else []
            for family, port, status in [*(checks or [(4, EAST_HEALTH_PORT, 503)]), (4, 10256, 200)]:
                name = f"{node.addresses[family]} port {port}"
                self._spawn(name, self._check(name, node.addresses[family], port, status))
        await self.take_tally()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def take_tally(self) -> Tally:
        """What happened since the last call. It waits for every request in flight, and for every dark port."""
        now = time.monotonic()
        await eventually(lambda: [name for name, last in self._progress.items() if last < now], [])
        tally, self._tally = self._tally, Tally()
        return tally

    def _spawn(self, name: str, work: Coroutine[None, None, None]) -> None:
        self._progress[name] = 0
        self._tasks.append(asyncio.create_task(work))

    async def _repeat(self, name: str, request: Request) -> None:
        while True:
            start = time.monotonic()
            if failure := await _failure(request):
                self._tally.failures.append(f"{time.strftime('%X')} {name}: {failure}")
            self._tally.requests += 1
            self._progress[name] = start
            await asyncio.sleep(PAUSE)

    async def _check(self, name: str, address: str, port: int, status: int) -> None:
        failed = 0
        while True:
            start = time.monotonic()
            if (await self.outside.get(address, port, "/healthz"))[0] != status:
                failed += 1
            else:
                if failed:
                    self._tally.dark_seconds = max(self._tally.dark_seconds, time.monotonic() - self._progress[name])
                    self._tally.dark_checks = max(self._tally.dark_checks, failed)
                failed, self._progress[name] = 0, start
            await asyncio.sleep(CHECK_PAUSE)


async def _failure(request: Request) -> str | None:
    try:
        await request()
    except OSError as error:
        return repr(error)
    return None


@asynccontextmanager
async def running_load(cluster: Cluster) -> AsyncIterator[Load]:
    with ExitStack() as stack:
        spaces = [stack.enter_context(closing(Namespace(node.pid_of("/pod", "client")))) for node in cluster.nodes]
        load = Load(cluster, spaces)
        try:
            await load.start()
            yield load
        finally:
            await load.stop()
