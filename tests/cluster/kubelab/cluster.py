"""Puts the cluster together, and asks it questions."""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

from cases.node import eventually
from netlab import Json, LabError
from netlab import cluster as control
from netlab.netns import Namespace

from . import HOME, SOURCE, addresses, images, kubeadm, machine, network
from .manual import Manual
from .node import Node

_API_SERVER = [
    "--authorization-mode=RBAC",
    "--allow-privileged",
    "--endpoint-reconciler-type=lease",
    "--kubelet-preferred-address-types=InternalIP",
]
# Not that of the nodes' lifecycle, to which a busy machine would look like a dead node.
_CONTROLLERS = "daemonset,deployment,replicaset,endpointslice,garbagecollector,serviceaccount,root-ca-cert-publisher"


class Cluster:
    def __init__(self, control_plane: control.Cluster, nodes: list[Node], outside: Namespace) -> None:
        self._control_plane, self.nodes, self.outside = control_plane, nodes, outside
        self.manual = Manual(control_plane.space)

    async def start(self) -> None:
        space, kubeconfig = self._control_plane.space, self._control_plane.kubeconfig
        os.environ["KUBECONFIG"] = str(kubeconfig)
        kubeadm.pose_as_control_plane(kubeconfig)
        network.connect(space, self.nodes, self.outside)
        common = [f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        authority = f"--root-ca-file={kubeconfig.with_name('apiserver.crt')}"
        self._control_plane.commands += [
            ["kube-controller-manager", *common, authority, f"--controllers={_CONTROLLERS}"],
            ["kube-scheduler", *common],
        ]
        await self._control_plane.start()

        version = (await self.run("kubeadm", "version", "-o", "short")).strip()
        await asyncio.gather(images.build_all(space, self.manual, version), self._install_addons(version))
        for node in self.nodes:
            await self.request("POST", "/api/v1/nodes", node.as_object())
            node.boot(kubeconfig)
        await self.kubectl("wait", "--for=condition=Ready", "--timeout=150s", "node", "--all")
        await self.kubectl("apply", "--filename", str(SOURCE / "workloads.yaml"))
        for workload in ("deployment/web", "daemonset/client"):
            await self.kubectl("rollout", "status", workload)
        await self.kubectl("wait", "--for=condition=Ready", "--timeout=150s", "pod/east", "pod/west")
        await self.kubectl("-n", "kube-system", "rollout", "status", "deployment/coredns")
        await self.runs("kube-proxy", self.nodes)

    async def _install_addons(self, version: str) -> None:
        flags = [f"--config={kubeadm.write_settings(version)}", f"--kubeconfig={self._control_plane.kubeconfig}"]
        for phase in kubeadm.PHASES:
            await self.run("kubeadm", "init", "phase", *phase, *flags)
        corefile = json.dumps({"data": {"Corefile": kubeadm.COREFILE}})
        await self.kubectl("-n", "kube-system", "patch", "configmap/coredns", "--patch", corefile)

    async def run(self, *argv: str) -> str:
        return await machine.run(self._control_plane.space, *argv)

    async def kubectl(self, *argv: str) -> str:
        return await self.run("kubectl", *argv)

    async def request(self, method: str, path: str, body: Json | str | None = None) -> Json:
        return await asyncio.to_thread(self._control_plane.api.request, method, path, body)

    async def write(self, item: Json) -> None:
        await asyncio.to_thread(self._control_plane.api.write, item)

    async def pods(self, selector: str) -> list[Json]:
        pods: list[Json] = (await self.request("GET", f"/api/v1/pods?labelSelector={selector}"))["items"]
        return pods

    async def containers(self, app: str) -> dict[str, str]:
        """The id of each running container of a DaemonSet of kube-system, and its node."""
        return {
            status["containerID"]: pod["spec"]["nodeName"]
            for pod in await self.pods(f"k8s-app={app}")
            for status in pod["status"].get("containerStatuses", [])
            if "running" in status["state"]
        }

    async def runs(self, app: str, nodes: list[Node]) -> None:
        """Waits until a DaemonSet of kube-system runs once on each of these nodes, and nowhere else."""

        async def where() -> list[str]:
            return sorted((await self.containers(app)).values())

        await eventually(where, [node.name for node in nodes])

    async def diagnosis(self) -> str:
        parts = [f"-- {path}\n{_end(path.read_text(errors='replace'))}" for path in sorted(HOME.glob("n*/*.log"))]
        with suppress(LabError):
            parts.append(_end(await self.kubectl("events", "--all-namespaces", "--types=Warning")))
            parts.append(await self.kubectl("get", "pods", "--all-namespaces", "--output=wide"))
        for path in sorted(HOME.glob("n*/log/pods/kube-system_*/*/*.log")):
            parts.append(f"-- {path}\n{_end(path.read_text(errors='replace'))}")
        return "\n".join(parts)


def _end(text: str) -> str:
    """The last lines, but for what the kubelet and containerd say in passing."""
    lines = [line for line in text.splitlines() if not re.match(r"I\d{4} |time=\S+ level=info", line)]
    return "\n".join(line[:300] for line in lines[-10:])


@asynccontextmanager
async def running_cluster() -> AsyncIterator[Cluster]:
    """Only the API server runs until `Cluster.start`."""
    async with AsyncExitStack() as stack:
        control_plane = await stack.enter_async_context(control.running_cluster(*_API_SERVER))
        nodes = [stack.enter_context(closing(Node(number))) for number in addresses.NODES]
        yield Cluster(control_plane, nodes, stack.enter_context(closing(Namespace())))
