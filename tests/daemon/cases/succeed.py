"""One proxy follows another, with no command in between."""

import json
from contextlib import closing

from netlab import addresses as plan
from netlab.cgroup import Cgroup

from .node import PATIENCE, Node, eventually

CHECKED = ["service checked type=LoadBalancer ip=vip12 ingress=lb2 etp=Local health=30100", "endpoints checked l2"]


async def lapsed(node: Node) -> bool:
    return bool(json.loads(await node.run("nftsvc", "status", "--json"))["lapsed"])


async def test_after_our_end_we_serve_on_until_kube_proxy_is_put_back(node: Node) -> None:
    # As on any node that has run in iptables mode: the chains are older than ours, so ours would win a tie.
    for tool in ("iptables", "ip6tables"):
        for chain in ("PREROUTING", "OUTPUT"):
            await node.run(tool, "-t", "nat", "-A", chain)
    for mode, backend in [("iptables", "r2"), ("nftables", "r3")]:
        await node.declare("endpoints web r1 ports=8080/tcp")
        ours = await node.nftsvc(f"mode={mode}", "--lease=2")
        async with node.undisturbed():
            await node.run("sleep", "1")
            ours.kill()
            await eventually(lambda: lapsed(node), True)
        await node.declare(f"endpoints web {backend} ports=8080/tcp")
        theirs = await node.kube_proxy(mode)
        assert await node.outcomes("l1", "vip10:80") == {f"{backend}:8080/client"}
        assert await node.outcomes("node", "vip10:80") == {f"{backend}:8080/masq"}
        assert await node.outcomes("exta", "lb1:80") == {f"{backend}:8080/masq"}
        await theirs.stop()


async def test_the_lease_is_under_a_minute_and_is_renewed_without_the_api_server(node: Node) -> None:
    async def lease() -> str:
        return await node.run("nft", "--stateless", "list", "set", "ip", "nftsvc", "lease")

    await (await node.nftsvc()).stop()
    assert "0 timeout 55s" in await lease()
    proxy = await node.nftsvc("--lease=2", "nftables.syncPeriod=1h")
    node.cluster.stop("kube-apiserver")
    await proxy.says("cannot follow")
    await node.run("sleep", "2")
    await eventually(lambda: lapsed(node), False)
    assert "repaired" not in proxy.log()
    await proxy.stop()
    await node.cluster.start()
    await node.nftsvc("--lease=0")
    assert "lease" not in await node.run("nft", "list", "ruleset")


async def test_in_iptables_mode_we_come_before_rules_that_a_plugin_adds_later(node: Node) -> None:
    async def with_plugin(*words: str) -> set[str]:
        """Among chains of one priority the newer runs first, as the plugin's do after a reboot."""
        proxy = await node.nftsvc(*words)
        for tool, family in [("iptables", 4), ("ip6tables", 6)]:
            vip, pod, source = (
                plan.resolve("vip10")[family],
                plan.resolve("r2")[family],
                plan.CLIENTS["exta"][1][0][family],
            )
            target = f"[{pod}]:8080" if family == 6 else f"{pod}:8080"
            await node.run(*f"{tool} -t nat -A PREROUTING -d {vip} -p tcp -j DNAT --to-destination {target}".split())
            await node.run(*f"{tool} -t nat -A POSTROUTING -p tcp --dport 8080 -j SNAT --to-source {source}".split())
        seen = await node.outcomes("exta", "vip10:80")
        await proxy.stop()
        await node.run("nft", "flush", "ruleset")
        return seen

    for mode in ("iptables", "ipvs", '""'):
        assert await with_plugin(f"mode={mode}", "iptables.masqueradeBit=14") == {"r1:8080/masq"}
    for words in (["mode=nftables"], ["mode=iptables", "--dnat-priority=-100", "--snat-priority=100"]):
        assert {outcome.split(":")[0] for outcome in await with_plugin(*words)} == {"r2"}
    assert await with_plugin("mode=iptables", "--snat-priority=100") == {"r1:8080/client"}


async def test_in_iptables_mode_health_checks_are_answered_on_every_address(node: Node) -> None:
    def answers() -> list[int]:
        return [
            node.get(30100, "/", address)[0] for name in ("primary", "lbnode") for address in plan.NODE[name].values()
        ]

    await node.declare(*CHECKED)
    for settings, elsewhere in [
        (["mode=iptables"], 200),
        (["mode=ipvs"], 200),
        (["mode=iptables", 'nodePortAddresses=["primary"]'], 0),
        (["mode=nftables"], 0),
    ]:
        proxy = await node.nftsvc(*settings)
        await eventually(answers, [200, 200, elsewhere, elsewhere])
        await proxy.stop()


async def test_a_daemon_starts_beside_the_last_and_takes_over_its_ports_and_programs(node: Node) -> None:
    async def is_ready() -> bool:
        return await node.start("nftsvc", "ready", str(file)).wait(PATIENCE) == 0

    await node.declare(*CHECKED)
    node.traffic.topology.prefer_primary()
    file = node.folder / "ready"
    with closing(Cgroup()) as node.traffic.cgroup:
        flags = [f"--socket-lb={node.traffic.cgroup.path}", "--socket-lb-localhost", f"--ready-file={file}"]
        old = await node.nftsvc(*flags)
        assert await is_ready()

        lost = node.launch("--master=https://127.0.0.1:1", *flags)
        await lost.says("cannot follow")
        assert node.get(10256, "/readyz")[0] == 200 and not await is_ready()
        await lost.stop()

        new = await node.nftsvc("bindAddressHardFail=true", *flags)
        assert await is_ready() and "we take over when it stops" in new.log()
        await old.stop()
        await eventually(lambda: node.get(30100, "/", plan.NODE["primary"][4])[0], 200)
        await node.declare("endpoints web r2 ports=8080/tcp")
        await node.reaches("nodelo", "loopback:30080", "r2:8080/masq")

    file.write_text("somebody's data")
    refused = node.launch(f"--ready-file={file}")
    assert await refused.wait(PATIENCE) == 1 and "is not an empty file" in refused.log()
    assert file.read_text() == "somebody's data"


async def test_a_daemon_that_cannot_sync_keeps_the_rules_as_and_where_they_are(node: Node) -> None:
    await (await node.nftsvc()).stop()
    async with node.undisturbed():
        for flag, complaint in [
            ("--master=https://127.0.0.1:1", "cannot follow"),
            ("--hostname-override=x", "stay as"),
        ]:
            proxy = node.launch(flag, "--lease=20")
            await proxy.says(complaint)
            assert "timeout 20s" in await node.run("nft", "list", "set", "ip", "nftsvc", "lease")
            assert node.get(10256, "/readyz")[0] == 503
            await proxy.stop()
            await (await node.nftsvc()).stop()


async def test_past_a_policy_of_drop_kube_proxys_openings_stay(node: Node) -> None:
    old = await node.kube_proxy("iptables")
    for tool in ("iptables", "ip6tables"):
        await node.run(tool, "-P", "FORWARD", "DROP")
    await old.stop()
    ours = await node.nftsvc("mode=iptables")
    await ours.says("removed kube-proxy's rules")
    await ours.says("the policy of chain FORWARD")
    assert await node.outcomes("exta", "primary:30080") == {"r1:8080/masq"}
    assert "KUBE-SERVICES" not in await node.run("iptables-save")


async def test_a_first_node_port_has_the_node_examined_again(node: Node) -> None:
    await node.declare("service web ip=vip10 ports=80/tcp")
    proxy = await node.nftsvc("mode=iptables")
    await proxy.says("examined this node warnings=0")
    await node.declare("service open type=NodePort ip=vip11 ports=80/tcp@30081")
    await proxy.says("not served on the secondary addresses")
