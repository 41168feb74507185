"""What the steps do to the cluster besides following the manual, and what must hold after each."""

import json
import time
from functools import partial

from cases.node import eventually
from netlab import Json
from netlab.addresses import FAMILIES

from . import HOME
from .addresses import EAST, EAST_NODE_PORT, MOVING, WEB
from .client import Client
from .cluster import Cluster
from .load import CHECK_PAUSE, Load
from .manual import IMAGE

# Twice what is promised, for a busy machine. A proxy that starts only when the last has gone takes longer still.
DARK_CHECKS = round(1 / CHECK_PAUSE)


class Operator:
    def __init__(self, cluster: Cluster, load: Load, lease: int) -> None:
        self.cluster, self.load, self.lease = cluster, load, lease
        self.nodes, self.follow = cluster.nodes, cluster.manual.follow
        self.paths_of_kube_proxy: dict[str, tuple[str, str]] = {}
        # For the step that runs.
        self.may_go_dark = False
        self.figures: list[str] = []
        self._moved_to = "west"

    def set_values(self, **values: object) -> None:
        """Writes the manual's values.yaml."""
        quick = {"image": IMAGE, "minReadySeconds": 1, "extraArgs": [f"--lease={self.lease}"]}
        (HOME / "values.yaml").write_text(json.dumps(quick | values))

    async def has_rules(self, *expected: set[str]) -> None:
        """Waits for `Node.rules`: one set for all nodes, or one for each."""
        wanted = list(expected) if len(expected) > 1 else [expected[0]] * len(self.nodes)
        await eventually(lambda: [node.rules() for node in self.nodes], wanted)

    async def paths(self) -> dict[str, tuple[str, str]]:
        """Who answers each kind of client, and which source it sees."""
        found = {}
        for family in FAMILIES:
            inside = self.load.pods + self.load.hosts
            targets = [(client, EAST[family], 80) for client in inside]
            targets += [
                (client, self.nodes[0].addresses[family], EAST_NODE_PORT) for client in [*inside, self.load.outside]
            ]
            for client, address, port in targets:
                for protocol in ("tcp", "udp"):
                    found[f"{client.name} to {address} {protocol}"] = await client.ask(address, port, protocol)
        return found

    async def move_endpoint(self) -> float:
        """Gives a Service another endpoint, and says how long it took until every node and pod reached that one.

        The old endpoint goes on answering, so stale rules show as its name.
        """
        pod = self._moved_to = "east" if self._moved_to == "west" else "west"
        status = (await self.cluster.request("GET", f"/api/v1/namespaces/default/pods/{pod}"))["status"]
        start = time.monotonic()
        for family, address in zip(FAMILIES, status["podIPs"], strict=True):
            await self.cluster.write(_slice_of_moving(family, address["ip"]))
        for client in self.load.pods + self.load.hosts:
            for family in FAMILIES:
                await eventually(partial(client.peek, MOVING[family]), pod)
        return time.monotonic() - start

    async def roll_web(self) -> None:
        old = {pod["metadata"]["name"] for pod in await self.cluster.pods("app=web")}
        restart = json.dumps({"spec": {"template": {"metadata": {"annotations": {"rolled": str(time.time())}}}}})
        await self.cluster.kubectl("patch", "deployment/web", "--patch", restart)
        await self.cluster.kubectl("rollout", "status", "deployment/web")
        new = {pod["metadata"]["name"] for pod in await self.cluster.pods("app=web")} - old

        async def answering(client: Client) -> set[str]:
            return {(await client.ask(WEB[family]))[0] for family in FAMILIES for _ in range(15)}

        for client in self.load.pods:
            await eventually(partial(answering, client), new)

    async def conclude(self) -> str:
        """Checks what must hold after every step, and returns the step's figures."""
        await self.move_endpoint()
        paths = await self.paths()
        differences = {path: (was, paths[path]) for path, was in self.paths_of_kube_proxy.items() if paths[path] != was}
        assert not differences, f"with kube-proxy at first, and now: {differences}"
        tally = await self.load.take_tally()
        assert not tally.failures, f"{len(tally.failures)} of {tally.requests} requests failed: {tally.failures[:20]}"
        dark = f"dark for {tally.dark_seconds:.2f} s"
        assert self.may_go_dark or tally.dark_checks < DARK_CHECKS, f"a health-check port was {dark}"
        figures, self.figures, self.may_go_dark = self.figures, [], False
        return ", ".join([f"{tally.requests} requests", dark, *figures])


def _slice_of_moving(family: int, address: str) -> Json:
    labels = {"kubernetes.io/service-name": "moving"}
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"namespace": "default", "name": f"moving-{family}", "labels": labels},
        "addressType": f"IPv{family}",
        "ports": [{"name": "", "port": 8080}],
        "endpoints": [{"addresses": [address]}],
    }
