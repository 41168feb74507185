"""The cluster's address plan. That of the Services is also in workloads.yaml."""

from netlab.addresses import Pair, pair

NODES = (1, 2, 3)
ROUTER = pair("192.168.1.1", "fd00:1::1")
OUTSIDE = pair("192.168.1.100", "fd00:1::100")

DNS = "10.96.0.10"
WEB = pair("10.96.0.80", "fd00:96::80")
EAST = pair("10.96.0.81", "fd00:96::81")
MOVING = pair("10.96.0.82", "fd00:96::82")
DIRECT = pair("192.0.2.80", "fd00:80::80")
WEB_NODE_PORT, EAST_NODE_PORT, EAST_HEALTH_PORT = 30080, 30081, 30999


def node(number: int) -> Pair:
    return pair(f"192.168.1.1{number}", f"fd00:1::1{number}")


def pods(number: int) -> Pair:
    return pair(f"10.244.{number}.0/24", f"fd00:244:{number}::/64")
