"""Outages, restarts and other writers."""

import asyncio
import json
import shutil

from netlab import addresses as plan
from netlab import objects

from .node import Node, eventually

OTHER = ["service other ip=vip11 ports=80/tcp", "endpoints other r2 ports=8080/tcp"]


async def test_an_outage_changes_nothing_even_if_the_daemon_restarts_in_it(node: Node) -> None:
    async def ruleset() -> str:
        """With handles, which show a rule that was written again, and without the time that the lease has left."""
        return await node.run("nft", "--handle", "--stateless", "list", "ruleset")

    first = await node.nftsvc()
    rules = await ruleset()
    async with node.undisturbed():
        node.cluster.stop("kube-apiserver")
        await first.says("cannot follow")
        assert node.get(10256, "/livez")[0] == 200
        assert await first.stop() == 0
        second = node.launch()
        await second.says("cannot follow", 2)
        assert await ruleset() == rules
        await node.cluster.start()
        await second.says("the rules are in place changed=0")
        assert await ruleset() == rules


async def test_a_server_that_restarts_behind_a_partition_is_caught_up_with(node: Node) -> None:
    await node.declare(*OTHER)
    proxy = await node.nftsvc()
    await eventually(node.requests, 8)
    cut = f"table ip cut {{ chain c {{ type filter hook input priority 0; ip saddr {plan.API_ADDRESS} drop; }}; }}"
    async with node.undisturbed():
        await node.run("nft", "-f", "-", stdin=cut)
        await node.declare(
            "delete service other", "service new ip=vip12 ports=80/tcp", "endpoints new r3 ports=8080/tcp"
        )
        # The new server has no history, so the daemon's versions have expired.
        node.cluster.stop("kube-apiserver")
        await node.cluster.start()
        assert await node.outcomes("l1", "vip11:80") == {"r2:8080/client"}
        await node.run("nft", "delete", "table", "ip", "cut")
        await node.reaches("l1", "vip12:80", "r3:8080/client")
        await node.reaches("l1", "vip11:80", "dropped")
    assert "listing Service objects again" in proxy.log()


async def test_a_server_that_is_restored_from_a_backup_is_followed_back(node: Node) -> None:
    data, backup = node.cluster.kubeconfig.with_name("etcd"), node.folder / "backup"
    node.cluster.stop("etcd")
    shutil.copytree(data, backup)
    await node.cluster.start()
    proxy = await node.nftsvc()
    # More versions than the server uses up in starting, so that it accepts ours and has nothing to send.
    for _ in range(30):
        await node.declare("endpoints web r3 ports=8080/tcp")
        await node.declare("endpoints web r2 ports=8080/tcp")
    await node.reaches("l1", "vip10:80", "r2:8080/client")
    node.cluster.stop()
    shutil.rmtree(data)
    shutil.move(backup, data)
    await node.cluster.start()
    await node.reaches("l1", "vip10:80", "r1:8080/client")
    assert proxy.log().count("resource version went back") == 1
    await node.declare("endpoints web r4 ports=8080/tcp")
    await node.reaches("l1", "vip10:80", "r4:8080/client")


async def test_a_killed_daemon_comes_back_to_what_it_missed(node: Node) -> None:
    await node.declare(*OTHER, "service dns ip=vip12 ports=53/udp", "endpoints dns r1 ports=8080/udp")
    await node.declare("service sticky ip=vip13 affinity=600", "endpoints sticky r1 r2 r3 r4 r5 r6 r7 r8")
    proxy = await node.nftsvc()

    async def choices() -> list[str]:
        clients = ("l1", "l2", "l3", "exta", "extb")
        return await node.traffic.once([flow for client in clients for flow in node.flows(client, "vip13:80")])

    chosen, queries = await choices(), node.flows("l1", "vip12:53", "udp")
    assert await node.traffic.exchange(queries) == ["r1:8080/client"] * 2
    async with node.undisturbed():
        proxy.kill()
        await node.declare("delete service other", "endpoints dns r2 ports=8080/udp")
        await node.nftsvc()
        assert await node.outcomes("l1", "vip11:80") == {"dropped"}
        await eventually(lambda: node.traffic.exchange(queries), ["r2:8080/client"] * 2)
    assert await choices() == chosen


async def test_a_flush_is_repaired_and_another_writers_service_is_removed(node: Node) -> None:
    proxy = await node.nftsvc("nftables.syncPeriod=1h")
    await node.run("nft", "flush", "ruleset")
    await proxy.says("repaired")
    await node.reaches("l1", "vip10:80", "r1:8080/client")

    stranger = [objects.service("stranger", {"ip": "vip20"}), *objects.endpoint_slices("stranger", ["r2"], {})]
    items = json.dumps({"kind": "List", "items": await asyncio.to_thread(node.cluster.api.dump) + stranger})
    async with node.undisturbed():
        assert "1 Service" in await node.run("nftsvc", "apply", f"--config={node.config()}", "-f-", stdin=items)
        await node.reaches("l1", "vip20:80", "dropped")


async def test_a_competing_writer_is_not_answered_blow_for_blow(node: Node) -> None:
    proxy = await node.nftsvc("nftables.syncPeriod=1h")
    for _ in range(100):
        await node.run("nft", "flush", "ruleset")
    await node.reaches("l1", "vip10:80", "r1:8080/client")
    assert 1 <= proxy.log().count("repaired our tables") < 25


async def test_a_commit_that_fails_shows_in_health_and_is_tried_again(node: Node) -> None:
    await node.nftsvc("nftables.syncPeriod=300ms")
    # Nobody else can touch a table that a running program owns.
    owner = node.start("sh", "-c", "(echo 'flush ruleset; add table ip nftsvc { flags owner; }'; sleep 600) | nft -i")
    await eventually(lambda: node.get(10256, "/livez")[0], 503)
    await node.declare(*OTHER)
    await eventually(lambda: node.metrics()["kubeproxy_sync_proxy_rules_service_changes_pending"], 1)
    assert node.metrics()['kubeproxy_sync_proxy_rules_nftables_sync_failures_total{ip_family="IPv4"}'] > 0
    owner.kill()
    await node.reaches("l1", "vip11:80", "r2:8080/client")
    await eventually(lambda: node.get(10256, "/livez")[0], 200)
