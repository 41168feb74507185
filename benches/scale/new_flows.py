#!/usr/bin/env -S python3 -B
"""The node's processor time for the first packet of a UDP flow, beside a table with one rule and kube-proxy.

Each contender has a network namespace. One thread writes frames into a veth pair there, and the kernel forwards each
before the call returns. Turns of a few milliseconds are shuffled, and the cost of making the frames is subtracted.
"""

import argparse
import ctypes
import json
import os
import random
import socket
import statistics
import struct
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import cluster
from apiserver import ApiServer

LIBC = ctypes.CDLL(None, use_errno=True)
CLONE_NEWNET, NETLINK_NETFILTER, ETH_P_ALL = 0x40000000, 12, 3
FLOWS = 1024  # in a turn, and the most that one sendmmsg takes
POD, STRANGER, NODE_MAC = "10.255.0.9", "198.51.100.9", "02:00:00:00:00:01"
NO_SERVICE = "10.200.0.1"
# The client, the destination, and the number of endpoints that its flows must reach.
CASES = {
    "1 endpoint": (POD, cluster.cluster_ip(0), 1),
    "5 endpoints": (POD, cluster.cluster_ip(1), 5),
    "1 endpoint, masqueraded": (STRANGER, cluster.cluster_ip(0), 1),
    "5 endpoints, masqueraded": (STRANGER, cluster.cluster_ip(1), 5),
    "No Service": (POD, NO_SERVICE, 1),
}
BASE = "One rule"
ONE_RULE = f"""table ip t {{ chain c {{ type nat hook prerouting priority -100;
    ip daddr {cluster.SERVICE_CIDR} meta l4proto udp dnat to {cluster.pod_ip(0)}:{cluster.TARGET_PORT}; }}; }}"""
MASQUERADE = "table ip t { chain d { type nat hook postrouting priority 100; masquerade fully-random; }; }"


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Frames:
    """The first packets of flows from one client, as sendmmsg takes them."""

    def __init__(self, source: str, destination: str, mac: str = NODE_MAC) -> None:
        addresses = socket.inet_aton(source) + socket.inet_aton(destination)
        header = struct.pack("!BBHIBBH", 0x45, 0, 46, 0, 64, socket.IPPROTO_UDP, 0) + addresses
        checksum = 0xFFFF - sum(struct.unpack("!10H", header)) % 0xFFFF
        start = bytes.fromhex(mac.replace(":", "") + "0200000000090800") + header[:10]
        start += struct.pack("!H", checksum) + addresses
        frames = [start + struct.pack("!HHHH18x", 10000 + n, cluster.SERVICE_PORT, 26, 0) for n in range(FLOWS)]
        self.data = ctypes.create_string_buffer(b"".join(frames))
        vectors = (struct.pack("PN", ctypes.addressof(self.data) + 60 * n, 60) for n in range(FLOWS))
        self.vectors = ctypes.create_string_buffer(b"".join(vectors))
        first = ctypes.addressof(self.vectors)
        messages = (struct.pack("PIPNPNi0PI0P", 0, 0, first + 16 * n, 1, 0, 0, 0, 0) for n in range(FLOWS))
        self.messages = ctypes.create_string_buffer(b"".join(messages))


class Node:
    """Moves this thread to a new namespace that forwards from `in0` to `out0`, whose peer ignores the frames."""

    def __init__(self, *rulesets: str) -> None:
        checked(LIBC.unshare(CLONE_NEWNET))
        for key, value in {
            "ipv4/ip_forward": 1,
            "ipv4/conf/all/rp_filter": 0,
            "ipv4/conf/default/rp_filter": 0,
        }.items():
            Path("/proc/sys/net", key).write_text(str(value))
        commands = f"""
            link set lo up
            link add in0 address {NODE_MAC} type veth peer name in1
            link add out0 type veth peer name out1
            link set in0 up
            link set in1 up
            link set out0 up
            link set out1 up
            address add {cluster.NODE_IP}/24 dev out0
            neighbour add 192.168.77.1 lladdr 02:00:00:00:00:02 dev out0
            route add default via 192.168.77.1
            route add {POD} dev in0
            route add {STRANGER} dev in0
        """
        subprocess.run(["ip", "-batch", "-"], input=commands.strip(), text=True, check=True)
        for ruleset in rulesets:
            subprocess.run(["nft", "-f", "-"], input=ruleset + "\n", text=True, check=True)
        self.namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self.feed = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        self.feed.bind(("in1", 0))
        self.conntrack = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)
        self.devices = os.open("/proc/thread-self/net/dev", os.O_RDONLY)

    def forwarded(self) -> int:
        lines = os.pread(self.devices, 1 << 14, 0).decode().splitlines()
        return next(int(line.split()[10]) for line in lines if line.split()[0] == "out0:")

    def turn(self, frames: Frames) -> tuple[float, int]:
        """Nanoseconds for each frame, and how many left the node. Then conntrack forgets them."""
        before, start = self.forwarded(), time.thread_time_ns()
        checked(LIBC.sendmmsg(self.feed.fileno(), frames.messages, FLOWS, 0))
        took, count = time.thread_time_ns() - start, self.forwarded() - before
        if count > 0:
            self.conntrack.send(struct.pack("IHHIIB3x", 20, 0x102, 5, 0, 0, socket.AF_INET))
            self.conntrack.recv(4096)
        return took / FLOWS, count

    def serves(self, case: str, is_one_rule: bool) -> bool:
        """Whether the flows of the case leave for the right number of endpoints, with the right source."""
        client, destination, endpoints = CASES[case]
        checked(LIBC.setns(self.namespace, CLONE_NEWNET))
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as tap:
            tap.bind(("out1", ETH_P_ALL))
            tap.settimeout(1)
            if self.turn(Frames(client, destination))[1] < FLOWS:
                return False
            frames = [frame for frame in (tap.recv(100) for _ in range(100)) if frame[12:14] == b"\x08\0"]
        sources, reached = ({socket.inet_ntoa(frame[at : at + 4]) for frame in frames} for at in (26, 30))
        return (
            sources == {POD if client == POD else cluster.NODE_IP}
            and len(reached) == (1 if is_one_rule else endpoints)
            and (destination in reached) == (destination == NO_SERVICE)
        )


def start_proxy(command: list[str], services: int, mixed: bool, stack: ExitStack) -> Node:
    node, objects = Node(), cluster.objects(services, 5, mixed)
    objects[2 + services] = cluster.endpoint_slice(0, [cluster.pod_ip(0)])
    api = ApiServer(json.loads(json.dumps(objects).replace('"TCP"', '"UDP"')))
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="new-flows-")))
    (folder / "kubeconfig").write_text(json.dumps(api.kubeconfig()))
    (folder / "config").write_text(json.dumps(cluster.proxy_config("nftables", str(folder / "kubeconfig"))))
    argv = [*command, "--config", str(folder / "config")]
    proxy = stack.enter_context(subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
    stack.callback(proxy.kill)
    return node


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nftsvc", default="target/release/nftsvc", help="the program; empty for none")
    parser.add_argument("--kube-proxy", default="kube-proxy", help="the program; empty for none")
    parser.add_argument("--services", type=int, default=1000)
    parser.add_argument("--mixed", action="store_true", help="with node ports, source ranges and affinity")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("rulesets", nargs="*", type=Path, help="more contenders, as text for nft")
    arguments = parser.parse_args()

    with ExitStack() as stack:
        plain, masquerading = Node(ONE_RULE), Node(ONE_RULE, MASQUERADE)
        turns = {(BASE, case): plain if CASES[case][0] == POD else masquerading for case in CASES}
        nodes = {path.stem: Node(path.read_text()) for path in arguments.rulesets}
        for name, command in {"nftsvc": [arguments.nftsvc, "run"], "kube-proxy": [arguments.kube_proxy]}.items():
            if command[0]:
                nodes[name] = start_proxy(command, arguments.services, arguments.mixed, stack)
        turns |= {(name, case): node for name, node in nodes.items() for case in CASES}
        deadline = time.monotonic() + 60
        for (name, case), node in turns.items():
            while not node.serves(case, name == BASE):
                if time.monotonic() > deadline:
                    raise SystemExit(f"{name} does not serve the case {case!r}")
                time.sleep(0.3)

        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        frames = {case: Frames(*CASES[case][:2]) for case in CASES}
        for_nobody = Frames(POD, NO_SERVICE, "02:00:00:00:00:03")
        times: dict[tuple[str, str], list[float]] = defaultdict(list)
        for _ in range(arguments.rounds):
            for name, case in random.sample(list(turns), len(turns)):
                node = turns[name, case]
                (making, _), (took, count) = node.turn(for_nobody), node.turn(frames[case])
                if count < FLOWS:
                    raise SystemExit(f"{name} forwarded {count} of {FLOWS} packets in the case {case!r}")
                times[name, case].append(took - making)

    base = times[BASE, next(iter(CASES))]

    def cell(own: list[float]) -> str:
        ratio = statistics.median(a / b for a, b in zip(own, base, strict=True))
        return f"{statistics.median(own) / 1000:.2f} µs, {ratio:.2f}×"

    print("| |", " | ".join(CASES), "|\n| ---", "| ---: " * len(CASES) + "|")
    for name in [BASE, *nodes]:
        print("|", name, "|", " | ".join(cell(times[name, case]) for case in CASES), "|")


if __name__ == "__main__":
    main()
