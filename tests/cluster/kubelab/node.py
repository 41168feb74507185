"""A node: containerd and a kubelet, in namespaces and a cgroup of their own."""

import json
import os
import time
from pathlib import Path
from tempfile import mkdtemp

from netlab import Json
from netlab.cgroup import Cgroup, own_cgroup
from netlab.netns import Namespace
from netlab.process import Process

from . import HOME, SOURCE, addresses, kubeadm
from .images import PAUSE

_CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_cgroup = true
disable_apparmor = true
cni = {{bin_dir = "{home}/plugins", conf_dir = "{home}/cni"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{BinaryName = "{source}/guarded-runc"}}
"""

_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "clusterDNS": [addresses.DNS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "volumePluginDir": "/var/lib/volume-plugins",
    # A node's cgroup has no controllers, and the machine's memory, disks and settings are not the node's.
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "protectKernelDefaults": True,
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%"},
    "localStorageCapacityIsolation": False,
    # How soon a pod sees that its ConfigMap has changed.
    "syncFrequency": "3s",
}


class Node:
    def __init__(self, number: int) -> None:
        self.number, self.name, self.space = number, f"n{number}", Namespace()
        self.addresses, self.home = addresses.node(number), HOME / self.name
        # Its parent is ours too, and so passes on no controller.
        self._cgroup = Path(mkdtemp(prefix=f"lab-{self.name}-", dir=own_cgroup()), "node")
        self._cgroup.mkdir()
        # Clients' sockets belong to the node's cgroup, or socket balancing would not see them.
        self.sockets = Cgroup(self._cgroup)
        self._init: Process | None = None

    def close(self) -> None:
        self.sockets.close()
        (self._cgroup / "cgroup.kill").write_text("1")
        while "populated 1" in (self._cgroup / "cgroup.events").read_text():
            time.sleep(0.05)
        for folder, _, _ in os.walk(self._cgroup.parent, topdown=False):
            os.rmdir(folder)
        if self._init:
            self._init.kill()
        self.space.close()

    def as_object(self) -> Json:
        networks = list(addresses.pods(self.number).values())
        metadata = {"name": self.name, "annotations": kubeadm.NODE_ANNOTATIONS}
        return {"metadata": metadata, "spec": {"podCIDR": networks[0], "podCIDRs": networks}}

    def boot(self, kubeconfig: Path) -> None:
        ipam = {
            "type": "host-local",
            "ranges": [[{"subnet": network}] for network in addresses.pods(self.number).values()],
            "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
        }
        plugins = [{"type": "ptp", "ipam": ipam}, {"type": "nftsvc-portmap", "capabilities": {"portMappings": True}}]
        network = {"cniVersion": "1.0.0", "name": "lab", "plugins": plugins}
        (self.home / "cni").mkdir(parents=True)
        (self.home / "plugins").mkdir()
        for plugin in [*Path(os.environ["RUNTIME_ROOT"], "usr/lib/cni").iterdir(), Path(os.environ["NFTSVC_PORTMAP"])]:
            (self.home / "plugins" / plugin.name).symlink_to(plugin)
        (self.home / "cni/lab.conflist").write_text(json.dumps(network))
        (self.home / "kubelet.json").write_text(json.dumps(_KUBELET))
        containerd = _CONTAINERD.format(pause=PAUSE, home=self.home, source=SOURCE)
        (self.home / "containerd.toml").write_text(containerd)

        join = ["sh", "-c", 'echo 0 >"$0/cgroup.procs" && exec "$@"', str(self._cgroup)]
        unshare = ["unshare", "--mount", "--uts", "--pid", "--ipc", "--cgroup", "--kill-child", "--mount-proc"]
        flags = [f"--kubeconfig={kubeconfig}", f"--node-ip={','.join(self.addresses.values())}"]
        boot = [str(SOURCE / "boot-node"), str(self.home), *flags]
        self._init = Process(self.space, [*join, *unshare, *boot], self.home / "boot.log")

    def pid_of(self, *command: str) -> int:
        """The first process on the node whose command line begins with these words."""
        for listing in self._cgroup.rglob("cgroup.procs"):
            for pid in _read(listing).split():
                if tuple(_read(Path("/proc", pid, "cmdline")).split("\0")[: len(command)]) == command:
                    return int(pid)
        raise LookupError(f"{self.name} does not run {command}")

    def run(self, *argv: str) -> str:
        """Runs a short command in the node's network namespace."""
        result = self.space.run(*argv)
        assert result.returncode == 0, f"{argv} on {self.name}: {result.stderr}"
        return result.stdout

    def log(self, container: str) -> str:
        """What the containers of this name in kube-system have written."""
        return "".join(map(_read, self.home.glob(f"log/pods/kube-system_*/{container}/*.log")))

    def rules(self) -> set[str]:
        """Who has something in the node's kernel: `kube-proxy`, `nftsvc` and its `programs`."""
        pins = Path(f"/proc/{self.pid_of('kubelet')}/root/sys/fs/bpf/nftsvc")
        found = {"programs"} if any(pins.glob("*")) else set()
        listings = [self.run("nft", "list", "chains", family) for family in ("ip", "ip6")]
        for proxy, sign in (("kube-proxy", "KUBE-SVC-"), ("nftsvc", " nftsvc {")):
            # kube-proxy writes one IP version after the other.
            if count := sum(sign in chains for chains in listings):
                found.add(proxy if count == len(listings) else f"half of {proxy}")
        return found


def _read(path: Path) -> str:
    """Processes and their cgroups come and go."""
    try:
        return path.read_text()
    except OSError:
        return ""
