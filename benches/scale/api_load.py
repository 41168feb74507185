#!/usr/bin/env python3
"""Counts what nftsvc and kube-proxy cost one real API server, and fails if nftsvc costs over 1.2 times as much."""

import argparse
import asyncio
import json
import sys
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

sys.dont_write_bytecode = True
sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/conformance"))

import cluster
from netlab import netns
from netlab.addresses import API_ADDRESS
from netlab.api import PORT
from netlab.cluster import Cluster, running_cluster
from netlab.process import Process

PROXIES = {"nftsvc": ["nftsvc", "run"], "kube-proxy": ["kube-proxy"]}
MEASURES = ["Bytes", "Requests", "Handshakes", "Attempts to connect"]
MOST = 1.2
ENDPOINTS = 5
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["ResponseStarted", "ResponseComplete"],
    "rules": [{"level": "None", "users": ["system:apiserver"]}, {"level": "Metadata"}],
}

# By proxy and measure.
Counts = Counter[tuple[str, str]]


def address(proxy: str, copy: int) -> str:
    return f"192.168.{100 + list(PROXIES).index(proxy)}.{1 + copy}"


def node(copy: int) -> cluster.Object:
    """With the conditions and images that make a real one large."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    conditions = [
        {"type": kind, "status": "False", "reason": f"KubeletHasNo{kind}", "lastHeartbeatTime": now}
        for kind in ("MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable")
    ]
    images = [{"names": [f"example.com/image-{n}@sha256:{n:064x}"], "sizeBytes": 10**8} for n in range(20)]
    plain = cluster.node()
    status = plain["status"] | {"conditions": conditions, "images": images}
    return plain | {"metadata": {"name": f"node-{copy}"}, "status": status}


def endpoint_slice(index: int, generation: int) -> cluster.Object:
    """With the references to pods that the controller adds."""
    item = cluster.endpoint_slice(index, cluster.initial_addresses(index + 100_000 * generation, ENDPOINTS))
    del item["metadata"]["uid"]
    for endpoint in item["endpoints"]:
        uid = str(uuid.uuid4())
        pod = {"name": f"svc-{index}-{uid[:8]}", "namespace": item["metadata"]["namespace"], "uid": uid}
        endpoint["targetRef"] = {"kind": "Pod", **pod}
    return item


def populate(server: Cluster, services: int, copies: int) -> None:
    for team in range(100):
        server.api.request("POST", "/api/v1/namespaces", {"metadata": {"name": f"team-{team}"}})
    for copy in range(copies):
        server.api.write(node(copy))
    # The first address is that of the Service `kubernetes`.
    for index in range(1, services + 1):
        service = cluster.service(index, mixed=True)
        del service["metadata"]["uid"]
        server.api.write(service)
        server.api.write(endpoint_slice(index, 0))


def start_counting(server: Cluster) -> None:
    """Counts on the server's side of the wire, so with TLS, pings and acknowledgements."""
    lines = ["add table ip count"]
    lines += [f"add chain ip count {hook} {{ type filter hook {hook} priority 0; }}" for hook in ("input", "output")]
    for proxy in PROXIES:
        peers = f"{address(proxy, -1)}/24"
        ours, theirs = f"input ip saddr {peers} tcp dport {PORT}", f"output ip daddr {peers} tcp sport {PORT}"
        for match, measure in [
            (ours, "Bytes"),
            (theirs, "Bytes"),
            (f"{theirs} tcp flags & syn == syn", "Handshakes"),
            (f"{ours} tcp flags & syn == syn", "Attempts to connect"),
        ]:
            lines.append(f'add rule ip count {match} counter comment "{proxy}/{measure}"')
    server.space.run("nft", "-f", "-", stdin="\n".join(lines)).check_returncode()


def counts(server: Cluster, audit_log: Path) -> Counts:
    total: Counts = Counter()
    for entry in json.loads(server.space.run("nft", "--json", "list", "ruleset").stdout)["nftables"]:
        if rule := entry.get("rule"):
            proxy, measure = rule["comment"].split("/")
            total[proxy, measure] += rule["expr"][-1]["counter"]["bytes" if measure == "Bytes" else "packets"]
    for proxy in PROXIES:
        total[proxy, "Requests"] = audit_log.read_text().count(f'"sourceIPs":["{address(proxy, -1)[:-1]}')
    return total


def start_proxy(server: Cluster, proxy: str, copy: int, folder: Path, stack: ExitStack) -> netns.Namespace:
    space, own, link = stack.enter_context(closing(netns.Namespace())), address(proxy, copy), f"{proxy}{copy}"
    server.space.ip(
        [
            f"link add {link} type veth peer eth0 netns {space.path}",
            f"link set {link} up",
            f"route add {own} dev {link}",
        ]
    )
    space.ip(["link set lo up", "link set eth0 up", f"address add {own} dev eth0", f"route add {API_ADDRESS} dev eth0"])
    config = cluster.proxy_config("nftables", str(server.kubeconfig))
    config |= {"hostnameOverride": f"node-{copy}", "clientConnection": {"kubeconfig": str(server.kubeconfig)}}
    config["nftables"]["minSyncPeriod"] = "10s"
    (folder / link).write_text(json.dumps(config))
    stack.callback(Process(space, [*PROXIES[proxy], f"--config={folder / link}"], folder / f"{link}.log").kill)
    return space


async def measure(options: argparse.Namespace, server: Cluster, folder: Path, stack: ExitStack) -> dict[str, Counts]:
    nodes: list[netns.Namespace] = []

    async def settle(index: int, generation: int, least: float) -> None:
        """Waits `least` seconds, and until every proxy has that slice: one that does nothing would be cheap."""
        await asyncio.sleep(least)
        wanted, deadline = endpoint_slice(index, generation)["endpoints"][0]["addresses"][0], time.monotonic() + 300
        for space in nodes:
            while f"{wanted} " not in space.run("nft", "list", "ruleset").stdout:
                assert time.monotonic() < deadline, "a proxy has not caught up"
                await asyncio.sleep(2)

    async def start() -> None:
        nodes.extend(start_proxy(server, it, copy, folder, stack) for it in PROXIES for copy in range(options.copies))
        await settle(1, 0, 30)

    async def outage() -> None:
        server.stop("kube-apiserver")
        await asyncio.sleep(60)
        await server.start()
        server.api.write(endpoint_slice(1, 1))
        await settle(1, 1, 150)

    async def quiet() -> None:
        for _ in range(2):
            # A kubelet reports every five minutes.
            for copy in range(options.copies):
                server.api.request("PUT", f"/api/v1/nodes/node-{copy}/status", node(copy))
            await asyncio.sleep(options.quiet / 2)

    async def changes() -> None:
        for index in range(1, 101):
            server.api.write(endpoint_slice(index, 2))
            await asyncio.sleep(0.1)
        await settle(100, 2, 20)

    phases: dict[str, Callable[[], Awaitable[None]]] = {
        "A start": start,
        # So early that no watch is due to be renewed, which would fall to one proxy or the other by chance.
        "100 slices change": changes,
        "An outage of 60 s": outage,
        f"{options.quiet} quiet seconds": quiet,
    }
    populate(server, options.services, options.copies)
    start_counting(server)
    results = {}
    for name, phase in phases.items():
        before = counts(server, folder / "audit.log")
        await phase()
        results[name] = counts(server, folder / "audit.log") - before
        print(name, dict(results[name]), file=sys.stderr, flush=True)
    return results | {"All": sum(results.values(), Counter())}


def report(results: dict[str, Counts], copies: int) -> bool:
    """Prints the mean of a node, and says whether all is within the bound."""
    print("| nftsvc / kube-proxy |", " | ".join(MEASURES), "|\n| --- |" + " ---: |" * len(MEASURES))
    is_within = True
    for phase, counted in results.items():
        cells = []
        for name in MEASURES:
            ours, theirs = (counted[proxy, name] / copies for proxy in PROXIES)
            digits = 0 if name == "Bytes" else 1
            cells.append(f"{ours:,.{digits}f} / {theirs:,.{digits}f}" + (f" ({ours / theirs:.2f}×)" if theirs else ""))
            is_within &= ours <= MOST * theirs
        print(f"| {phase} |", " | ".join(cells), "|")
    return is_within


async def run(options: argparse.Namespace) -> bool:
    with TemporaryDirectory(prefix="api-load-") as name:
        folder = Path(name)
        (folder / "audit.json").write_text(json.dumps(AUDIT_POLICY))
        flags = [f"--audit-policy-file={folder}/audit.json", f"--audit-log-path={folder}/audit.log"]
        flags += [f"--service-cluster-ip-range={cluster.SERVICE_CIDR}", "--enable-priority-and-fairness"]
        async with running_cluster(*flags) as server:
            with ExitStack() as stack:
                return report(await measure(options, server, folder, stack), options.copies)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--services", type=int, default=1000, help="at least 100")
    parser.add_argument("--copies", type=int, default=3, help="nodes for each proxy, to even out their jitter")
    parser.add_argument("--quiet", type=int, default=600, help="seconds")
    options = parser.parse_args()
    netns.leave_host()
    return int(not asyncio.run(run(options)))


if __name__ == "__main__":
    sys.exit(main())
