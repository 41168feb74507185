"""A node of the lab with an API server, and what the tests do to it."""

import asyncio
import http.client
import inspect
import itertools
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from netlab import Json, objects
from netlab import addresses as plan
from netlab.bench import Bench, bench_for
from netlab.cluster import Cluster
from netlab.process import Process
from netlab.scenario import Scenario
from netlab.traffic import Flow

Case = Callable[["Node"], Awaitable[None]]

PATIENCE = 60  # seconds; it bounds only how long a failure takes

# In the notation of scenarios, which `Node.declare` takes.
CLUSTER = [
    "node",
    "service web type=LoadBalancer ip=vip10 ingress=lb1 ports=80/tcp@30080",
    "endpoints web r1 ports=8080/tcp",
]
# What packets must do in CLUSTER: the client, the target and the outcome.
PATHS = [
    ("l1", "vip10:80", "r1:8080/client"),
    ("node", "vip10:80", "r1:8080/masq"),
    ("exta", "lb1:80", "r1:8080/masq"),
    ("exta", "primary:30080", "r1:8080/masq"),
]


async def eventually(observe: Callable[[], object], expected: object) -> None:
    deadline = time.monotonic() + PATIENCE
    while True:
        seen = observe()
        if (seen := await seen if inspect.isawaitable(seen) else seen) == expected:
            return
        assert time.monotonic() < deadline, f"expected {expected!r}, observed {seen!r}"
        await asyncio.sleep(0.05)


class Proxy(Process):
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    async def says(self, text: str, times: int = 1) -> None:
        await eventually(lambda: self.log().count(text) >= times, True)

    async def stop(self) -> int | None:
        self.terminate()
        return await self.wait(PATIENCE)


class Node:
    def __init__(self, bench: Bench, cluster: Cluster) -> None:
        self.traffic, self.folder, self.cluster = bench.traffic, bench.folder, cluster
        self.space = bench.traffic.topology.node
        self.proxies: list[Proxy] = []
        self.objects: dict[str, list[Json]] = {}

    async def declare(self, *statements: str) -> None:
        """Takes `node`, `service`, `endpoints` and `delete KIND NAME` statements."""
        for statement in statements:
            options = dict(word.split("=", 1) for word in statement.split() if "=" in word)
            match [word for word in statement.split() if "=" not in word]:
                case ["node"]:
                    self.objects["node"] = [objects.node(plan.NODE_NAME, options)]
                case ["service", name]:
                    self.objects[f"service {name}"] = [objects.service(name, options)]
                case ["endpoints", name, *backends]:
                    self.objects[f"endpoints {name}"] = objects.endpoint_slices(name, backends, options)
                case ["delete", *key]:
                    del self.objects[" ".join(key)]
                case _:
                    raise ValueError(statement)
        await asyncio.to_thread(self.cluster.api.converge, [*itertools.chain(*self.objects.values())])

    def config(self, *settings: str) -> Path:
        """Writes the lab's configuration, which leaves the machine's settings alone, with `PATH=VALUE` changes."""
        overrides = {"clientConnection.kubeconfig": str(self.cluster.kubeconfig)}
        config = objects.proxy_config(overrides | dict(setting.split("=", 1) for setting in settings))
        path = self.folder / f"config-{len(self.proxies)}.json"
        path.write_text(json.dumps(config))
        return path

    def start(self, *argv: str) -> Proxy:
        self.proxies.append(Proxy(self.space, argv, self.folder / f"{len(self.proxies)}.log"))
        return self.proxies[-1]

    def launch(self, *words: str) -> Proxy:
        """Starts nftsvc with flags, which begin with a dash, and settings."""
        config = self.config(*(word for word in words if not word.startswith("-")))
        return self.start("nftsvc", "run", f"--config={config}", *(word for word in words if word.startswith("-")))

    async def nftsvc(self, *words: str) -> Proxy:
        proxy = self.launch(*words)
        await proxy.says("the rules are in place")
        return proxy

    async def kube_proxy(self, mode: str) -> Proxy:
        settings = [f"mode={mode}", "iptables.localhostNodePorts=false", "iptables.minSyncPeriod=100ms"]
        proxy = self.start("kube-proxy", f"--config={self.config(*settings)}")
        name = "kubeproxy_sync_proxy_rules_last_timestamp_seconds"
        await eventually(lambda: sum(v > 0 for k, v in self.metrics().items() if k.startswith(name)), 2)
        return proxy

    async def run(self, *argv: str, stdin: str = "") -> str:
        result = await asyncio.to_thread(self.space.run, *argv, stdin=stdin)
        assert result.returncode == 0, f"{argv}: {result.stderr}"
        return result.stdout

    async def tables(self) -> set[str]:
        return {line.split()[-1] for line in (await self.run("nft", "list", "tables")).splitlines()}

    def get(self, port: int, path: str, address: str = "127.0.0.1") -> tuple[int, str]:
        """The status is 0 if nobody listens, and -1 if the listener closed before it answered."""
        connection = http.client.HTTPConnection(address, port, timeout=5)
        try:
            with self.space.entered():
                connection.connect()
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        except ConnectionRefusedError:
            return 0, ""
        except ConnectionError:
            return -1, ""
        finally:
            connection.close()

    def metrics(self) -> dict[str, float]:
        lines = (line.rpartition(" ") for line in self.get(10249, "/metrics")[1].splitlines())
        return {name: float(value) for name, _, value in lines if not name.startswith("#")}

    def requests(self) -> float:
        """How many the proxy has made of the API server."""
        return sum(value for name, value in self.metrics().items() if name.startswith("rest_client_requests"))

    def flows(self, client: str, target: str, protocol: str = "tcp") -> list[Flow]:
        """One for each IP version."""
        name, port = target.split(":")
        sources = plan.CLIENTS[client][1][0]
        return [self.traffic.open(client, sources[f], protocol, (plan.resolve(name)[f], int(port))) for f in sources]

    async def outcomes(self, client: str, target: str) -> set[str]:
        return set(await self.traffic.once([flow for _ in range(8) for flow in self.flows(client, target)]))

    async def reaches(self, client: str, target: str, *expected: str) -> None:
        await eventually(lambda: self.outcomes(client, target), set(expected))

    @asynccontextmanager
    async def undisturbed(self) -> AsyncIterator[None]:
        """Keeps opening connections on every path, and using old ones, and fails if one fares otherwise."""
        expected = [outcome for _, _, outcome in PATHS for _ in plan.FAMILIES]
        done = asyncio.Event()

        def open_all() -> list[Flow]:
            return [flow for client, target, _ in PATHS for flow in self.flows(client, target)]

        async def keep_connecting() -> None:
            last = False
            while not last:
                last = done.is_set()
                assert (new := await self.traffic.once(open_all())) == expected, f"new connections: {new}"
                assert (old := await self.traffic.exchange(held)) == expected, f"old connections: {old}"
                await asyncio.sleep(0.002)

        held = open_all()
        assert await self.traffic.exchange(held) == expected
        task = asyncio.create_task(keep_connecting())
        try:
            yield
        finally:
            done.set()
            await task
            for flow in held:
                flow.close()

    def logs(self) -> str:
        return "\n".join(f"-- proxy {n}\n{proxy.log()[-3000:]}" for n, proxy in enumerate(self.proxies))


@asynccontextmanager
async def node_for(cluster: Cluster) -> AsyncIterator[Node]:
    await cluster.start()
    async with bench_for(Scenario(Path(), [], "")) as bench:
        bench.traffic.topology.attach_control_plane(cluster.space)
        node = Node(bench, cluster)
        await node.declare()
        await node.declare(*CLUSTER)
        try:
            yield node
        finally:
            for proxy in node.proxies:
                proxy.kill()
