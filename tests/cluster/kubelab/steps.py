"""An operator's way from kube-proxy to nftsvc and back, with the mistakes that must do no harm.

After each step `Operator.conclude` checks that no request failed, that no health-check port was dark, that packets
take kube-proxy's paths, and that the rules which decide follow the cluster.
"""

import asyncio
import json
import re
import time
from functools import partial
from pathlib import Path

from cases.node import eventually
from netlab.addresses import API_ADDRESS, CLUSTER_CIDR, FAMILIES
from netlab.api import PORT

from . import CHECKOUT
from .addresses import DIRECT, EAST, EAST_NODE_PORT, OUTSIDE
from .client import Client, exchange
from .host_ports import host_ports_work_beside_the_daemon
from .images import NEXT_IMAGE
from .node import Node
from .operator import Operator

THEIRS, OURS, BOTH = {"kube-proxy"}, {"nftsvc"}, {"kube-proxy", "nftsvc"}
KUBE_PROXY = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy"


async def kube_proxy_alone(operator: Operator) -> None:
    await operator.has_rules(THEIRS)
    operator.paths_of_kube_proxy = await operator.paths()


async def a_trial_takes_one_node_and_restarts_no_other(operator: Operator) -> None:
    cluster, (first, *others) = operator.cluster, operator.nodes
    before = await cluster.containers("kube-proxy")
    operator.set_values()
    await operator.follow("trial")
    await cluster.runs("kube-proxy", others)
    await cluster.runs("nftsvc", [first])
    await operator.has_rules(OURS, THEIRS, THEIRS)
    assert (await cluster.containers("kube-proxy")).items() < before.items()
    # A warning of `doctor` would be an exit status.
    seen = await operator.follow("inspect")
    assert "table nftsvc: " in seen
    assert re.search(rf"default/east +tcp +{OUTSIDE[4]}:\d+ +{first.addresses[4]}:{EAST_NODE_PORT} ", seen)
    one = await cluster.kubectl("-n", "kube-system", "exec", "daemonset/nftsvc", "--", "nftsvc", "status", "web")
    assert "default/web" in one and "default/east" not in one


async def the_chart_takes_over_every_node(operator: Operator) -> None:
    await operator.follow("install", "stop-kube-proxy")
    await operator.cluster.runs("kube-proxy", [])
    await operator.cluster.runs("nftsvc", operator.nodes)
    await operator.has_rules(OURS)
    await operator.roll_web()


async def kubeadm_leaves_the_install_alone(operator: Operator) -> None:
    await operator.follow("kubeadm-off")
    before = await operator.cluster.request("GET", KUBE_PROXY)
    await operator.follow("kubeadm-addon")
    assert (await operator.cluster.request("GET", KUBE_PROXY))["spec"] == before["spec"]


async def a_plugin_that_starts_later_still_comes_second(operator: Operator) -> None:
    """As after a reboot, iptables' chains are newer than ours. The plugin must see endpoints, not cluster IPs."""
    for node in operator.nodes:
        for family, table, iptables in ((4, "ip", "iptables-nft"), (6, "ip6", "ip6tables-nft")):
            node.run("nft", "delete", "table", table, "nat")
            for chain in ("PREROUTING", "OUTPUT"):
                node.run(iptables, "-t", "nat", "-A", chain, "-d", EAST[family], "-j", "REDIRECT")


async def a_wrong_api_server_stops_the_rollout_at_the_first_node(operator: Operator) -> None:
    cluster = operator.cluster
    before = await cluster.containers("nftsvc")
    operator.set_values(apiServer=f"https://{API_ADDRESS}:1")
    rollout = asyncio.create_task(operator.follow("install"))
    try:
        # Had the first probe passed, the old pod would have gone by the time of the fifth.
        await eventually(partial(_failed_startup_probes, operator), True)
        assert not rollout.done()
    finally:
        rollout.cancel()
    assert len(await cluster.pods("k8s-app=nftsvc")) == len(before) + 1
    await operator.follow("undo-upgrade")
    await eventually(partial(cluster.containers, "nftsvc"), before)


async def _failed_startup_probes(operator: Operator) -> bool:
    newest = max(await operator.cluster.pods("k8s-app=nftsvc"), key=lambda pod: pod["metadata"]["creationTimestamp"])
    if "--master" not in json.dumps(newest["spec"]):
        return False
    events = await operator.cluster.request(
        "GET", f"/api/v1/events?fieldSelector=involvedObject.uid={newest['metadata']['uid']}"
    )
    return any("not in place yet" in event["message"] and event["count"] >= 5 for event in events["items"])


async def direct_return_reaches_another_node_and_outlasts_a_restart(operator: Operator) -> None:
    cluster, outside, (_, second, third) = operator.cluster, operator.load.outside, operator.nodes

    def announce(node: Node) -> None:
        cluster.outside.ip(f"route replace {DIRECT[family]} via {node.addresses[family]}" for family in FAMILIES)

    before = await cluster.containers("nftsvc")
    operator.set_values(xdp={"interfaces": ["eth0"]}, maxSurge="100%")
    await operator.follow("install")
    await _has_rolled(operator, before)
    announce(second)
    for family in FAMILIES:
        await eventually(partial(outside.peek, DIRECT[family]), "east")
        assert await outside.ask(DIRECT[family], 80, "udp") == ("east", OUTSIDE[family])
    with await outside.connect(DIRECT[4], 80) as v4, await outside.connect(DIRECT[6], 80) as v6:
        before = await cluster.containers("nftsvc")
        await operator.follow("restart")
        await _has_rolled(operator, before)
        for node in (second, third):
            announce(node)
            assert [await exchange(v4), await exchange(v6)] == [f"east {OUTSIDE[it]}".encode() for it in FAMILIES]
    _, metrics = await operator.load.hosts[2].get("127.0.0.1", 10249, "/metrics")
    assert re.search(rf'nftsvc_direct_packets_total{{action="forwarded",frontend="{DIRECT[4]}:80/tcp"}} [1-9]', metrics)


async def an_upgrade_turns_on_socket_balancing(operator: Operator) -> None:
    before = await operator.cluster.containers("nftsvc")
    socket_lb = {"enabled": True, "pods": True, "localhost": True}
    operator.set_values(image=NEXT_IMAGE, socketLB=socket_lb, maxSurge="100%")
    await operator.follow("install")
    await _has_rolled(operator, before)
    await _balances_sockets(operator, True)
    for host in operator.load.hosts:
        await eventually(partial(host.peek, "127.0.0.1", EAST_NODE_PORT), "east")
    await operator.roll_web()


async def an_edit_of_the_configmap_waits_for_a_restart(operator: Operator) -> None:
    cluster, outside = operator.cluster, operator.load.outside
    before = await cluster.containers("nftsvc")
    path = "/api/v1/namespaces/kube-system/configmaps/kube-proxy"
    text = json.dumps(await cluster.request("GET", path))
    await cluster.request(
        "PUT", path, json.loads(text.replace(r"metricsBindAddress: \"\"", "metricsBindAddress: 0.0.0.0"))
    )

    await eventually(lambda: ["waits for a restart" in node.log("nftsvc") for node in operator.nodes], [True] * 3)
    assert await cluster.containers("nftsvc") == before
    for node in operator.nodes:
        assert (await outside.get(node.addresses[4], 10249, "/metrics"))[0] == 0

    # The socket programs pass from each daemon to the next.
    await operator.follow("restart")
    await _has_rolled(operator, before)
    await _balances_sockets(operator, True)
    for node in operator.nodes:
        await eventually(partial(_metrics_that_alerts_lack, outside, node), set())


async def _metrics_that_alerts_lack(client: Client, node: Node) -> set[str]:
    alerts = (CHECKOUT / "deploy/chart/templates/alerts.yaml").read_text()
    needed = set(re.findall(r"\b(?:nftsvc|kubeproxy)_\w+", alerts))
    assert needed
    _, metrics = await client.get(node.addresses[4], 10249, "/metrics")
    return needed - set(re.findall(r"^\w+", metrics, re.MULTILINE))


async def socket_programs_lapse_when_the_next_pod_lacks_their_mounts(operator: Operator) -> None:
    """This pod also has the chart's own configuration, and so its own credentials."""
    before = await operator.cluster.containers("nftsvc")
    config = {"clusterCIDR": ",".join(CLUSTER_CIDR.values()), "conntrack": {"maxPerCore": 0, "min": 0}}
    operator.set_values(config=config, apiServer=f"https://{API_ADDRESS}:{PORT}", maxSurge="100%")
    await operator.follow("install")
    await _has_rolled(operator, before)
    operator.figures.append(f"sockets follow after {await operator.move_endpoint():.1f} s")
    await _balances_sockets(operator, False)


async def a_rollback_and_the_clean_up_leave_nothing(operator: Operator) -> None:
    await operator.follow("uninstall")
    # With no other proxy, our rules serve on after their lease.
    await asyncio.sleep(operator.lease + 1)
    await operator.has_rules(OURS | {"programs"})
    await operator.follow("start-kube-proxy", "kubeadm-on")
    await operator.has_rules(BOTH | {"programs"})
    await operator.move_endpoint()
    operator.may_go_dark = True
    await operator.follow("clean")
    await operator.has_rules(THEIRS)


async def the_image_runs_in_kube_proxys_daemonset(operator: Operator) -> None:
    before = await operator.cluster.containers("kube-proxy")
    await operator.follow("in-place")
    await _has_rolled(operator, before, "kube-proxy")
    await operator.has_rules(OURS)


async def the_daemon_rolls_there_to_a_short_lease(operator: Operator) -> None:
    before = await operator.cluster.containers("kube-proxy")
    container = {"name": "kube-proxy", "args": ["--ready-file=/dev/shm/ready", f"--lease={operator.lease}"]}
    strategy = {"rollingUpdate": {"maxSurge": "100%", "maxUnavailable": 0}}
    patch = {"spec": {"updateStrategy": strategy, "template": {"spec": {"containers": [container]}}}}
    await operator.cluster.kubectl("-n", "kube-system", "patch", "daemonset/kube-proxy", "--patch", json.dumps(patch))
    await _has_rolled(operator, before, "kube-proxy")


async def kubeadm_brings_kube_proxy_back_and_it_decides(operator: Operator) -> None:
    await _kube_proxy_comes_back(operator, "kubeadm-addon")


async def rollout_undo_does_so_too(operator: Operator) -> None:
    # The first goes back to nftsvc with its short lease.
    before = await operator.cluster.containers("kube-proxy")
    await operator.follow("undo-in-place")
    await _has_rolled(operator, before, "kube-proxy")
    await operator.has_rules(OURS)
    await _kube_proxy_comes_back(operator, "undo-in-place")


async def the_plain_manifests_take_over(operator: Operator) -> None:
    await operator.follow("install-plain", "stop-kube-proxy")
    await operator.cluster.runs("kube-proxy", [])
    await operator.has_rules(OURS)


async def the_clean_up_cuts_their_lease_short(operator: Operator) -> None:
    operator.may_go_dark = True
    await operator.follow("uninstall-plain", "start-kube-proxy")
    await operator.has_rules(BOTH)
    await operator.follow("clean")
    await operator.has_rules(THEIRS)


async def _has_rolled(operator: Operator, before: dict[str, str], app: str = "nftsvc") -> None:
    async def survivors() -> set[str]:
        return before.keys() & await operator.cluster.containers(app)

    await eventually(survivors, set())
    await operator.cluster.runs(app, operator.nodes)


async def _kube_proxy_comes_back(operator: Operator, commands: str) -> None:
    """With no further command its rules must decide, though ours are still there."""
    # It starts only when we have gone.
    operator.may_go_dark = True
    daemons = [Path("/proc", str(node.pid_of("/usr/local/bin/kube-proxy"))) for node in operator.nodes]

    async def last_exit() -> float:
        await eventually(lambda: any(daemon.exists() for daemon in daemons), False)
        return time.monotonic()

    gone, _ = await asyncio.gather(last_exit(), operator.follow(commands))
    await operator.move_endpoint()
    operator.figures.append(f"kube-proxy decides {time.monotonic() - gone:.1f} s after the last daemon's end")
    await operator.has_rules(BOTH)


async def _balances_sockets(operator: Operator, expected: bool) -> None:
    async def is_balanced(client: Client, node: Node, address: str) -> bool:
        """Conntrack then knows the connection only as one to the endpoint."""
        with await client.connect(address, 80) as sock:
            port = str(sock.getsockname()[1])
            return not node.run("conntrack", "-L", "-p", "tcp", "--sport", port, "--orig-dst", address)

    for node, host, pod in zip(operator.nodes, operator.load.hosts, operator.load.pods, strict=True):
        for client in (host, pod):
            for family in FAMILIES:
                await eventually(partial(is_balanced, client, node, EAST[family]), expected)


STEPS = [
    kube_proxy_alone,
    a_trial_takes_one_node_and_restarts_no_other,
    the_chart_takes_over_every_node,
    host_ports_work_beside_the_daemon,
    kubeadm_leaves_the_install_alone,
    a_plugin_that_starts_later_still_comes_second,
    a_wrong_api_server_stops_the_rollout_at_the_first_node,
    direct_return_reaches_another_node_and_outlasts_a_restart,
    an_upgrade_turns_on_socket_balancing,
    an_edit_of_the_configmap_waits_for_a_restart,
    socket_programs_lapse_when_the_next_pod_lacks_their_mounts,
    a_rollback_and_the_clean_up_leave_nothing,
    the_image_runs_in_kube_proxys_daemonset,
    the_daemon_rolls_there_to_a_short_lease,
    kubeadm_brings_kube_proxy_back_and_it_decides,
    rollout_undo_does_so_too,
    the_plain_manifests_take_over,
    the_clean_up_cuts_their_lease_short,
]
