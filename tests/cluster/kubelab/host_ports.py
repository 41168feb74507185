"""Pods with a `hostPort`, which containerd hands to nftsvc-portmap."""

from functools import partial

from cases.node import eventually
from netlab.addresses import FAMILIES

from .addresses import OUTSIDE
from .operator import Operator

PODS = "/api/v1/namespaces/default/pods"
PORT = 8088


async def host_ports_work_beside_the_daemon(operator: Operator) -> None:
    """The second pod gets the port only if the first one's DEL has freed it."""
    cluster, load, node = operator.cluster, operator.load, operator.nodes[0]
    ports = [{"containerPort": 8080, "hostPort": PORT, "protocol": protocol} for protocol in ("TCP", "UDP")]
    container = {"name": "serve", "image": "localhost/pod:lab", "args": ["serve"], "ports": ports}
    spec = {"nodeName": node.name, "terminationGracePeriodSeconds": 1, "containers": [container]}
    for name in ("first", "second"):
        await cluster.request("POST", PODS, {"metadata": {"name": name}, "spec": spec})
        await eventually(partial(load.hosts[0].peek, "127.0.0.1", PORT), name)
        for family in FAMILIES:
            for protocol in ("tcp", "udp"):
                address = node.addresses[family]
                assert await load.outside.ask(address, PORT, protocol) == (name, OUTSIDE[family])
                for client in load.pods + load.hosts:
                    assert (await client.ask(address, PORT, protocol))[0] == name, client.name
        assert '"lab/' in node.run("nft", "list", "table", "ip6", "nftsvc-portmap")
        await cluster.kubectl("delete", f"pod/{name}")
        await eventually(lambda: '"lab/' in node.run("nft", "list", "table", "ip", "nftsvc-portmap"), False)
