"""The configuration, the flags, and the Node."""

import json
import shutil

from netlab import addresses as plan

from .node import PATIENCE, Node, eventually


async def test_bad_settings_are_refused_before_anything_is_written(node: Node) -> None:
    for words, cause in [
        (["nftables.masqueradeBit=32"], "masqueradeBit"),
        (["clientConnection.kubeconfig=/nowhere", "conntrack.udpTimeout=41s"], "/nowhere"),
        (["--socket-lb=/proc", "conntrack.udpTimeout=41s"], "not a cgroup"),
        (['clusterCIDR=""', "--strict"], "clusterCIDR is empty"),
        (["clusterCIDR=10.244.0.0/16", "--strict"], "no IPv6 network"),
    ]:
        proxy = node.launch(*words)
        assert await proxy.wait(PATIENCE) == 1 and cause in proxy.log(), words
    for flags, cause in [
        ("--write-config-to=file", "not supported"),
        ("--cluster-cidr=10.0.0.0/33", "clusterCIDR"),
        ("--cleanup --init-only", "exclude each other"),
        ("--service-proxy-name=second", "--table"),
    ]:
        proxy = node.start("nftsvc", "run", "--conntrack-max-per-core=0", *flags.split())
        assert await proxy.wait(PATIENCE) == 2 and cause in proxy.log(), flags
    assert not await node.tables()
    assert await node.run("cat", "/proc/sys/net/netfilter/nf_conntrack_udp_timeout") != "41\n"
    settings = ["clusterCIDR=10.244.0.0/16", "mode=iptables", "clientConnection.qps=50"]
    doubtful = await node.nftsvc(*settings, "--profiling", "--logging-format=json")
    warnings = [line["message"] for line in map(json.loads, doubtful.log().splitlines()) if line["level"] == "WARN"]
    for text in ("no IPv6 network", "--profiling, clientConnection.qps"):
        assert sum(text in warning for warning in warnings) == 1, text


async def test_the_daemon_warns_of_what_applies_to_this_node_and_of_nothing_else(node: Node) -> None:
    async def warnings() -> list[str]:
        proxy = await node.nftsvc("mode=iptables", "--logging-format=json")
        await proxy.says("examined this node")
        await proxy.stop()
        return [line["message"] for line in map(json.loads, proxy.log().splitlines()) if line["level"] == "WARN"]

    await node.declare("service web ip=vip10 ports=80/tcp")
    assert await warnings() == []
    await node.run("iptables", "-P", "FORWARD", "DROP")
    [warning] = await warnings()
    assert "the policy of chain FORWARD" in warning
    await node.run("sh", "-c", warning.split("`")[1])
    await node.declare("service web type=NodePort ip=vip10 ports=80/tcp@30080")
    [warning] = await warnings()
    assert "node ports are not served on the secondary addresses" in warning


async def test_flags_do_for_a_file_and_set_only_the_sysctls_that_they_name(node: Node) -> None:
    async def sysctls() -> set[str]:
        return set((await node.run("sh", "-c", "cd /proc/sys/net/netfilter; grep . *timeout* *liberal *_max")).split())

    before = await sysctls()
    await (await node.nftsvc()).stop()
    assert await sysctls() == before
    flags = f"""--proxy-mode=nftables --hostname-override={plan.NODE_NAME} --kubeconfig={node.cluster.kubeconfig}
        --masquerade-all --oom-score-adj=0 --conntrack-max-per-core=0 --conntrack-tcp-be-liberal
        --conntrack-udp-timeout=41s --healthz-bind-address=127.0.0.1:10300 --cleanup=false --init-only=0"""
    node.start("nftsvc", "run", *flags.split())
    await node.reaches("l1", "vip10:80", "r1:8080/masq")
    assert node.get(10300, "/livez")[0] == 200
    changed = {"tcp_be_liberal:1", "udp_timeout:41", "tcp_timeout_established:86400", "tcp_timeout_close_wait:3600"}
    assert await sysctls() - before == {f"nf_conntrack_{setting}" for setting in changed}


async def test_an_edited_configuration_is_taken_up_unless_it_is_invalid(node: Node) -> None:
    # The name must survive the restart, as it stands for `run`.
    path, program = node.config(), node.folder / "kube-proxy"
    program.symlink_to(str(shutil.which("nftsvc")))
    proxy = node.start(str(program), f"--config={path}")
    await proxy.says("the rules are in place")
    async with node.undisturbed():
        shutil.move(node.config("nftables.masqueradeBit=99"), path)
        await proxy.says("keeping the configuration")
    shutil.move(node.config("nftables.masqueradeAll=true"), path)
    await node.reaches("l1", "vip10:80", "r1:8080/masq")
    assert proxy.status() is None


async def test_an_update_of_a_mounted_config_map_waits_for_a_restart(node: Node) -> None:
    volume = node.folder / "volume"

    def publish(version: str, kubeconfig: str, *settings: str) -> None:
        """As a kubelet does."""
        (volume / version).mkdir(parents=True)
        (volume / version / "kubeconfig").write_text(kubeconfig)
        shutil.move(
            node.config(f"clientConnection.kubeconfig={volume}/kubeconfig", *settings), volume / version / "config"
        )
        (volume / "..new").symlink_to(version)
        (volume / "..new").rename(volume / "..data")

    good = node.cluster.kubeconfig.read_text()
    publish("..1", good)
    for name in ("config", "kubeconfig"):
        (volume / name).symlink_to(f"..data/{name}")
    command = ["nftsvc", "run", f"--config={volume}/config"]
    proxy = node.start(*command)
    await proxy.says("the rules are in place")
    async with node.undisturbed():
        publish("..2", good.replace(plan.API_ADDRESS, "127.0.0.1"), "nftables.masqueradeAll=true")
        shutil.rmtree(volume / "..1")
        await proxy.says("the mounted configuration has changed, and waits for a restart")
        await proxy.says("the kubeconfig has changed, and waits for a restart")
    await node.declare("endpoints web r2 ports=8080/tcp")
    await node.reaches("l1", "vip10:80", "r2:8080/client")

    publish("..3", good, "nftables.masqueradeAll=true")
    await proxy.stop()
    node.start(*command)
    await node.reaches("l1", "vip10:80", "r2:8080/masq")


async def test_a_node_that_is_missing_is_told_of_before_a_service_needs_it(node: Node) -> None:
    await node.declare("service web ip=vip10 ports=80/tcp")
    proxy = await node.nftsvc("--hostname-override=mistyped")
    assert 'no Node "mistyped"' in proxy.log()
    await node.reaches("l1", "vip10:80", "r1:8080/client")


async def test_the_nodes_arrival_zone_addresses_and_pod_network_are_followed(node: Node) -> None:
    await node.declare("delete node", "service near ip=vip11", "endpoints near r1:zone-a r2:zone-b")
    await node.declare("service local type=LoadBalancer ip=vip12 etp=Local health=30100", "endpoints local l1")
    proxy = node.launch("detectLocalMode=NodeCIDR")
    await proxy.says("no usable Node")
    assert not await node.tables()
    await node.declare("node")
    await node.reaches("l1", "vip11:80", "r1:8080/client")
    await node.declare("node zone=zone-b")
    await node.reaches("l1", "vip11:80", "r2:8080/client")

    (own,) = node.objects["node"]
    addresses = [{"type": "InternalIP", "address": ip} for ip in plan.NODE["secondary"].values()]
    node.objects["node"] = [own | {"status": {"addresses": addresses}}]
    await node.declare()
    await node.reaches("exta", "secondary:30080", "r1:8080/masq")
    await node.reaches("exta", "primary:30080", "refused")
    await eventually(lambda: [node.get(30100, "/", plan.NODE[n][6])[0] for n in ("primary", "secondary")], [0, 200])

    # A pod network changes only by the Node being made again.
    await node.declare("delete node")
    await eventually(lambda: node.get(10256, "/healthz")[0], 503)
    assert await node.outcomes("l1", "vip10:80") == {"r1:8080/client"}
    cidrs = list(plan.REMOTE_POD_CIDR.values())
    node.objects["node"] = [own | {"spec": {"podCIDR": cidrs[0], "podCIDRs": cidrs}}]
    await node.declare()
    await node.reaches("l1", "vip10:80", "r1:8080/masq")
    assert node.get(10256, "/healthz")[0] == 200
