"""One LAN with the control plane as its router, the nodes, and a client outside the cluster."""

from netlab.addresses import FAMILIES, Pair
from netlab.netns import Namespace

from . import addresses
from .node import Node

_PREFIX = {4: 24, 6: 64}
_SETTINGS = {"ipv6/conf/all/accept_dad": 0, "ipv6/conf/default/accept_dad": 0}
_FORWARDING = {"ipv4/ip_forward": 1, "ipv6/conf/all/forwarding": 1}


def _assign(device: str, own: Pair) -> list[str]:
    return [
        *(f"address add {own[family]}/{_PREFIX[family]} dev {device}" for family in FAMILIES),
        f"link set {device} up",
    ]


def connect(router: Namespace, nodes: list[Node], outside: Namespace) -> None:
    router.sysctl(_SETTINGS)
    router.ip(["link add lan type bridge mcast_snooping 0", *_assign("lan", addresses.ROUTER)])
    hosts = [(node.name, node.space, node.addresses) for node in nodes]
    for name, space, own in [*hosts, ("outside", outside, addresses.OUTSIDE)]:
        space.sysctl(_SETTINGS)
        router.ip([f"link add {name} type veth peer name eth0 netns {space.path}", f"link set {name} master lan up"])
        space.ip(["link set lo up", *_assign("eth0", own)])
        space.ip(f"route add default via {addresses.ROUTER[family]}" for family in FAMILIES)
    for node in nodes:
        node.space.sysctl(_FORWARDING)
        routes = [f"route add {addresses.pods(node.number)[f]} via {node.addresses[f]}" for f in FAMILIES]
        for space in [router, *(peer.space for peer in nodes if peer is not node)]:
            space.ip(routes)
