"""What a release left in the kernel is taken over whole, under traffic."""

import asyncio
import json
import socket
import struct
from pathlib import Path

from cases.node import PATHS, Node
from clients import LOCALHOST, Clients
from netlab import Json
from rig import REMOTE_PODS, Release, explain, our_program, program_node, socket_lb_flags, status, walk

_NETLINK_NETFILTER = 12
_NFT_MSG_GETGEN = 10 << 8 | 16


async def state_is_adopted(release: Release, node: Node, command: str, masquerade: str) -> None:
    flags, ours, clients = [f"--masquerade={masquerade}", *socket_lb_flags(node)], our_program(), Clients(node)
    daemon = await program_node(node, release.program, command, *flags)
    # These clients are silent during the upgrade, so nothing can make their entries and counts again.
    dormant = await clients.spread("vip12")

    async with clients.undisturbed():
        before = await _view(node, release.program)
        _assert_kept(before, await _view(node, ours))
        layouts, generation, maps = await _layouts(node), _generation(node), _pinned_maps()
        learnt = await _learnt(node)
        assert bool(maps) == bool(node.traffic.cgroup)
        assert not daemon or await daemon.stop() == 0
        # A lease is the one thing that a daemon writes with nothing to change, so it first runs without.
        daemon = await program_node(node, ours, command, *flags, *(["--lease=0"] if daemon else []))
        if await _layouts(node) == layouts:
            assert _generation(node) == generation, "the tables were written to, though their layout is the same"
        if daemon:
            assert await daemon.stop() == 0
            await program_node(node, ours, command, *flags)

    _assert_kept(before, await _view(node, ours))
    kept = await _learnt(node)
    lost = [key for key, count in learnt.items() if kept.get(key, -1) < count]
    assert not lost, f"affinity entries or counters were lost: {lost[:20]}"
    assert await _connections(node, "default/dormant") == clients.opened["vip12"]
    assert await _connections(node, "default/sticky") == clients.opened["vip11"]
    assert await clients.crowd("vip12") == dormant, "clients lost their affinity"
    # Another layout of the maps has another folder.
    if {path.parent for path in _pinned_maps()} == {path.parent for path in maps}:
        assert maps.items() <= _pinned_maps().items(), "maps were replaced, though their layout is the same"

    # What was adopted can be changed: only the clients of an endpoint that leaves have to move.
    leaver = dormant[0].partition(":")[0]
    stayers = " ".join(pod for pod in REMOTE_PODS if pod != leaver)
    await node.declare(f"endpoints dormant {stayers}")
    # Slices arrive in order, so once packets show this change, the daemon has made both.
    await node.declare("endpoints web r2 ports=8080/tcp")
    if command == "apply":
        await program_node(node, ours, command, *flags)
    await node.reaches(*(LOCALHOST if node.traffic.cgroup else ("node", "vip10:80")), "r2:8080/masq")
    await node.reaches("exta", "lb1:80", "r2:8080/masq")
    for old, new in zip(dormant, await clients.crowd("vip12"), strict=True):
        assert new.endswith("/masq") and (new != old) == (old == dormant[0]), f"{old} became {new} as {leaver} left"


async def newer_layout_is_refused(release: Release, node: Node) -> None:
    """The release neither undoes nor misreads a layout that it does not know, and says how to go back."""
    daemon = await program_node(node, release.program, "run")
    assert daemon
    old = await _layouts(node)
    async with Clients(node).undisturbed():
        # In a rolling upgrade the old daemon is still there.
        await program_node(node, our_program(), "apply")
        new, generation = await _layouts(node), _generation(node)
        if new == old:
            return
        cause = f"has layout version {new[0]}, and this release knows only {old[0]}"
        await daemon.says(cause)
        await daemon.stop()
        config = f"--config={node.config()}"
        for words in (["status"], ["apply", config, "-f-"], ["run", config], ["cleanup"]):
            objects = json.dumps({"kind": "List", "items": await asyncio.to_thread(node.cluster.api.dump)})
            result = await asyncio.to_thread(node.space.run, str(release.program), *words, stdin=objects)
            assert result.returncode and cause in result.stderr and "--rebuild" in result.stderr, result
        assert _generation(node) == generation, "the release wrote to tables that it does not know"

    await program_node(node, release.program, "apply", "--rebuild")
    assert await _layouts(node) == old
    for path in PATHS:
        await node.reaches(*path)


async def _learnt(node: Node) -> dict[str, int]:
    """What packets left in the tables: each affinity entry, and each counter with its value."""
    found = {}
    for family in ("ip", "ip6"):
        for name in ("affinity", "frontend-counts", "endpoint-counts"):
            listing = json.loads(await node.run("nft", "--json", "list", "set", family, "nftsvc", name))
            for element in listing["nftables"][-1]["set"]["elem"]:
                found[f"{name} {_plain(element)}"] = element["elem"].get("counter", {}).get("packets", 0)
    return found


async def _view(node: Node, program: Path) -> dict[str, object]:
    """Every value that `status` and `explain` read from the kernel, but for the words, which may change."""
    parts = walk({"status": await status(node, program), "explain": await explain(node, program)})
    return {
        path: len(value) if isinstance(value, list) else value
        for path, value in parts
        if not isinstance(value, dict) and not path.endswith(".text")
    }


def _assert_kept(before: dict[str, object], after: dict[str, object]) -> None:
    def is_kept(path: str) -> bool:
        old, new = before[path], after.get(path, "absent")
        if path.endswith(".connections.total") and isinstance(old, int) and isinstance(new, int):
            return new >= old
        return new == old

    changed = [f"{path}: {before[path]} became {after.get(path, 'absent')}" for path in before if not is_kept(path)]
    assert not changed, "\n".join(changed[:20])


async def _connections(node: Node, service: str) -> int:
    [found] = [each for each in (await status(node, our_program()))["services"] if each["id"] == service]
    return sum(frontend["connections"]["total"] for frontend in found["frontends"])


async def _layouts(node: Node) -> list[int]:
    """The version of each table's layout."""
    versions = []
    for family in ("ip", "ip6"):
        listing = json.loads(await node.run("nft", "--json", "list", "map", family, "nftsvc", "state"))
        [version] = [value for key, value in listing["nftables"][-1]["map"]["elem"] if _plain(key) == 0]
        versions.append(version)
    return versions


def _plain(key: Json | int) -> object:
    """nft wraps a key that has a comment."""
    return key["elem"]["val"] if isinstance(key, dict) else key


def _generation(node: Node) -> int:
    """A number that the kernel raises with each commit to nftables in the namespace."""
    with node.space.entered(), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as kernel:
        kernel.send(struct.pack("IHHII4x", 20, _NFT_MSG_GETGEN, 1, 0, 0))
        reply = kernel.recv(4096)
    assert struct.unpack_from("H", reply, 4) == (_NFT_MSG_GETGEN - 1,), "the kernel did not tell its generation"
    return int.from_bytes(reply[24:28], "big")


def _pinned_maps() -> dict[Path, int]:
    """A map that is made and pinned anew has another inode."""
    return {path: path.stat().st_ino for path in Path("/sys/fs/bpf/nftsvc").glob("*/*/*") if path.is_file()}
