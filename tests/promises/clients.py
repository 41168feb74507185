"""Clients that keep a node busy while one program takes over from another."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from cases.node import PATHS, Node
from netlab import addresses as plan
from netlab.traffic import DROPPED, REFUSED, Flow

# The client, the target and the outcome.
_FIXED = [
    *PATHS,
    ("exta", "lb2:80", "r2:8080/masq"),
    ("extb", "lb2:80", DROPPED),
    ("extb", "xip1:80", "r2:8080/masq"),
    ("exta", "lb3:80", "l2:8080/client"),
    ("exta", "primary:30081", "l2:8080/client"),
    ("l1", "vip16:80", "l2:8080/client"),
    ("l2", "vip16:80", "l2:8080/masq"),
    ("l1", "vip18:80", REFUSED),
]
# Only the eBPF programs can serve it.
LOCALHOST = ("nodelo", "loopback:30080")
_CROWD = 12


class Clients:
    def __init__(self, node: Node) -> None:
        self._node, self._traffic = node, node.traffic
        self.opened: Counter[str] = Counter()  # connections of the crowd, by target

    async def crowd(self, target: str) -> list[str]:
        """Where each of many clients gets to, in both IP versions."""
        flows = [
            self._traffic.open("crowda", source[family], "tcp", (plan.resolve(target)[family], 80))
            for source in plan.CLIENTS["crowda"][1][:_CROWD]
            for family in plan.FAMILIES
        ]
        self.opened[target] += len(flows)
        return await self._traffic.once(flows)

    async def spread(self, target: str) -> list[str]:
        """Like `crowd`, for a first visit. Were all at one endpoint, to stay there would prove nothing."""
        outcomes = await self.crowd(target)
        assert len(set(outcomes)) > 1 and all(outcome.endswith("/masq") for outcome in outcomes), outcomes
        return outcomes

    async def _connect(self, client: str, target: str) -> list[str]:
        return await self._traffic.once(self._node.flows(client, target))

    @asynccontextmanager
    async def undisturbed(self) -> AsyncIterator[None]:
        """Keeps opening connections and using old ones, and fails if one fares otherwise than at first."""
        held: list[Flow] = [
            flow
            for client in ("l1", "node", "exta")
            for target in ("vip11:80", "vip17:80")
            for protocol in ("tcp", "udp")
            for flow in self._node.flows(client, target, protocol)
        ]
        first = await self._traffic.exchange(held)
        assert not {DROPPED, REFUSED} & set(first), first
        self.opened["vip11"] += len(held) // 2
        fixed = _FIXED + ([(*LOCALHOST, "r1:8080/masq")] if self._traffic.cgroup else [])
        done = asyncio.Event()

        async def repeat(name: str, probe: Callable[[], Awaitable[list[str]]], expected: list[str]) -> None:
            last = False
            while not last:
                last = done.is_set()
                assert (seen := await probe()) == expected, f"{name}: expected {expected}, observed {seen}"
                await asyncio.sleep(0.005)

        loops = [("old connections", partial(self._traffic.exchange, held), first)]
        loops += [(f"{who} to {to}", partial(self._connect, who, to), [outcome] * 2) for who, to, outcome in fixed]
        loops += [(f"crowd to {to}", partial(self.crowd, to), await self.spread(to)) for to in ("vip11", "vip13")]
        tasks = [asyncio.create_task(repeat(*loop)) for loop in loops]
        try:
            yield
        finally:
            done.set()
            await asyncio.wait(tasks)
            for flow in held:
                flow.close()
            await asyncio.gather(*tasks)
