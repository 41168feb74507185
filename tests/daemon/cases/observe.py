"""What the HTTP servers say, and that their clients can hold nothing up."""

import json
import re
from contextlib import ExitStack
from datetime import UTC, datetime

from netlab import addresses as plan

from .node import PATIENCE, Node, eventually

PREFIX = "kubeproxy_sync_proxy_rules_"


async def test_metrics_have_kube_proxys_names_types_labels_and_counts(node: Node) -> None:
    async def history(start: str) -> tuple[set[str], dict[str, float]]:
        await node.declare(
            "service inner ip=vip11 itp=Local ports=80",
            "service outer type=LoadBalancer ip=vip12 ingress=lb2,lb3 etp=Local health=30100 ports=80/tcp@30081",
            "service empty ip=vip13 itp=Local",
            "endpoints inner r1",
            "endpoints outer r1 ports=8080/tcp",
            "endpoints web r1 ports=8080/tcp",
        )
        proxy = await (node.nftsvc() if start == "nftsvc" else node.kube_proxy("nftables"))
        await node.reaches("l1", "vip10:80", "r1:8080/client")
        await node.declare("endpoints web r2 ports=8080/tcp")
        for item in node.objects["endpoints web"]:
            trigger = {"endpoints.kubernetes.io/last-change-trigger-time": datetime.now(UTC).isoformat()}
            metadata = item["metadata"] | {"annotations": trigger}
            node.cluster.api.write(item | {"metadata": metadata, "ports": [item["ports"][0] | {"port": 8081}]})
        await node.reaches("l1", "vip10:80", "r2:8081/client")
        await eventually(lambda: node.metrics().get(f'{programmed}{{ip_family="IPv6"}}'), 1)
        assert [node.get(10256, path)[0] for path in ("/healthz", "/livez", "/livez")] == [200] * 3
        assert node.get(10249, "/healthz") == (200, "ok") and node.get(10249, "/proxyMode") == (200, "nftables")
        assert json.loads(node.get(10249, "/configz")[1])["kubeproxy.config.k8s.io"]["Mode"] == "nftables"
        assert 'kubernetes_healthcheck{name="ping"' in node.get(10249, "/metrics/slis")[1]
        types, values = set(re.findall("# TYPE kubeproxy.*", node.get(10249, "/metrics")[1])), node.metrics()
        await proxy.stop()
        return types, values

    programmed = "kubeproxy_network_programming_duration_seconds_count"
    their_types, theirs = await history("kube-proxy")
    our_types, ours = await history("nftsvc")
    assert their_types <= our_types, their_types - our_types
    shared = re.compile("kubeproxy_|process_(cpu|resident|start)|rest_client_request(s_total|_duration_seconds_count)")
    missing = [name for name in theirs if shared.match(name) and name not in ours and "POST" not in name]
    assert not missing, missing
    exact = re.compile(f"{programmed}|.*no_local_endpoints|.*_pending|kubeproxy_proxy_")
    differing = {
        name: (value, ours[name]) for name, value in theirs.items() if exact.match(name) and ours[name] != value
    }
    assert not differing, differing
    assert ours[PREFIX + 'no_local_endpoints_total{ip_family="IPv4",traffic_policy="internal"}'] == 2

    await node.nftsvc()
    await node.declare("endpoints inner l1", "delete service outer")
    await eventually(lambda: sum(value for name, value in node.metrics().items() if "no_local" in name), 0)


async def test_a_daemon_that_has_not_heard_from_the_server_says_so(node: Node) -> None:
    def answers() -> list[int]:
        return [node.get(10256, path)[0] for path in ("/livez", "/healthz", "/readyz")]

    def last_updated() -> set[str]:
        return set(re.findall(r'"lastUpdated":"(\d+)', node.get(10256, "/healthz")[1]))

    def silence() -> float:
        return node.metrics()["nftsvc_api_server_silence_seconds"]

    lost = node.launch("--master=https://127.0.0.1:1")
    await lost.says("cannot connect to 127.0.0.1:1")
    await eventually(answers, [200, 200, 503])
    assert last_updated() == {"0001"}
    await eventually(lambda: silence() > 1, True)
    await lost.stop()

    await node.nftsvc()
    assert answers() == [200] * 3 and "0001" not in last_updated()
    await eventually(lambda: silence() > 1, True)
    await node.declare("endpoints web r2 ports=8080/tcp")
    await eventually(lambda: silence() < 1, True)
    # That change says nothing of the other kinds.
    assert node.metrics()['nftsvc_watch_silence_seconds{kind="Node"}'] > 1


async def test_idle_slow_and_rude_clients_hold_nothing_up(node: Node) -> None:
    await node.declare("service local type=LoadBalancer ip=vip11 etp=Local health=30100", "endpoints local l1")
    # Far fewer descriptors than there will be clients.
    node.start("prlimit", "--nofile=400", "nftsvc", "run", f"--config={node.config()}")
    primary = plan.NODE["primary"][4]
    servers = [(10256, "/livez", primary), (10249, "/metrics", "127.0.0.1"), (30100, "/", primary)]
    await eventually(lambda: [node.get(*server)[0] for server in servers], [200] * 3)
    with ExitStack() as stack:
        for port, path, address in servers:
            for request in [b"", b"GET / HT", f"GET {path} HTTP/1.1\r\n\r\n".encode() * 50, b"\x16\x03\0"] * 150:
                client = stack.enter_context(node.space.socket(address, "tcp"))
                client.connect((address, port))
                client.sendall(request)
        assert [node.get(*server)[0] for server in servers] == [200] * 3
        await node.declare("endpoints web r2 ports=8080/tcp", "endpoints local r1")
        await node.reaches("l1", "vip10:80", "r2:8080/client")
        await eventually(lambda: node.get(*servers[2])[0], 503)


async def test_a_port_that_is_taken_is_waited_for_unless_that_is_fatal(node: Node) -> None:
    with node.space.socket("127.0.0.1", "tcp") as squatter:
        squatter.bind(("127.0.0.1", 10249))
        squatter.listen()
        fatal = node.launch("bindAddressHardFail=true")
        assert await fatal.wait(PATIENCE) == 1 and "127.0.0.1:10249" in fatal.log()
        assert not await node.tables()
        await node.nftsvc()
    await eventually(lambda: node.get(10249, "/healthz")[0], 200)
