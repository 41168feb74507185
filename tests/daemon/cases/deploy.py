"""Both ways to install: the API server takes them, and the static binary works with no more than they grant."""

import asyncio
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from netlab import Json
from netlab import addresses as plan
from netlab.api import PORT

from .node import PATIENCE, Node, Proxy, eventually

DEPLOY = Path(__file__).resolve().parents[3] / "deploy"
ACCOUNTS = "/api/v1/namespaces/kube-system/serviceaccounts"
COLLECTIONS = {
    "ServiceAccount": ACCOUNTS,
    "ClusterRole": "/apis/rbac.authorization.k8s.io/v1/clusterroles",
    "ClusterRoleBinding": "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings",
    "DaemonSet": "/apis/apps/v1/namespaces/kube-system/daemonsets",
}
# Gives a folder what a container has: /proc with its settings read-only, and a root that is too but for /dev/shm.
CONTAINER = """
mount --bind "$0" "$0" && mount --bind "$0/dev/shm" "$0/dev/shm" &&
mount -t proc proc "$0/proc" && mount --bind -o ro "$0/proc/sys" "$0/proc/sys" &&
mount -o remount,bind,ro "$0" && exec python3 -c '
import ctypes, os, sys
os.chroot(sys.argv[1])
os.chdir("/")
for capability in range(64):
    if str(capability) not in sys.argv[2].split():
        ctypes.CDLL(None).prctl(24, capability)  # PR_CAPBSET_DROP
os.execv(sys.argv[3], sys.argv[3:])' "$0" "$@"
"""
CAPABILITIES = {"NET_ADMIN": "12"}
SECRETS = "var/run/secrets/kubernetes.io/serviceaccount"


async def request(node: Node, method: str, path: str, body: Json | str | None = None) -> Json:
    return await asyncio.to_thread(node.cluster.api.request, method, path, body)


class Container:
    """The image's files, and what a kubelet adds to them. The first volume has `files`."""

    def __init__(self, node: Node, spec: Json, files: dict[str, str]) -> None:
        self.node, self.root = node, node.folder / "root"
        self.command = [word.replace("$(NODE_NAME)", plan.NODE_NAME) for word in spec["command"]]
        volume = self.root / spec["volumeMounts"][0]["mountPath"][1:]
        for folder in (self.root / SECRETS, volume, self.root / "proc", self.root / "dev/shm"):
            folder.mkdir(parents=True)
        subprocess.run([DEPLOY / "image-files", os.environ["NFTSVC_STATIC"], self.root], check=True)
        shutil.copy(node.cluster.kubeconfig.with_name("apiserver.crt"), self.root / SECRETS / "ca.crt")
        (self.root / SECRETS / "namespace").write_text("kube-system")
        (self.root / "etc/hosts").write_text(f"{plan.API_ADDRESS} kubernetes\n")
        for name, text in files.items():
            (volume / name).write_text(text)

    async def issue_token(self, account: str) -> None:
        answer = await request(self.node, "POST", f"{ACCOUNTS}/{account}/token", {"spec": {}})
        (self.root / SECRETS / "token").write_text(answer["status"]["token"])

    def passes(self, probe: Json) -> bool:
        if "exec" in probe:
            return self.node.space.run("chroot", str(self.root), *probe["exec"]["command"]).returncode == 0
        get = probe["httpGet"]
        return self.node.get(get["port"], get["path"], get["host"])[0] == 200

    def start(self, capabilities: list[str]) -> Proxy:
        added = " ".join(CAPABILITIES[name] for name in capabilities)
        # A name, so that the static binary has to resolve one.
        server = ["KUBERNETES_SERVICE_HOST=kubernetes", f"KUBERNETES_SERVICE_PORT={PORT}"]
        unshare = ["unshare", "--mount", "--pid", "--fork"]
        return self.node.start("env", *server, *unshare, "sh", "-c", CONTAINER, str(self.root), added, *self.command)


async def test_the_daemonset_works_in_an_empty_root_with_its_own_permissions(node: Node) -> None:
    made = {}
    for document in re.split(
        r"^---\n", "---\n".join(path.read_text() for path in DEPLOY.glob("*.yaml")), flags=re.MULTILINE
    ):
        kind = re.findall(r"^kind: (\w+)", document, re.MULTILINE)[0]
        made[kind] = await request(node, "POST", COLLECTIONS[kind] + "?fieldValidation=Strict", document)
    pod = made["DaemonSet"]["spec"]["template"]["spec"]
    (init,), (spec,) = pod["initContainers"], pod["containers"]
    settings = ['clientConnection.kubeconfig=""', 'hostnameOverride=""', "conntrack.udpTimeout=77s"]
    container = Container(node, spec, {"config.conf": node.config(*settings).read_text()})

    prepare = 'mount -t proc proc "$0/proc" && exec chroot "$0" "$@"'
    await node.run("unshare", "--mount", "--pid", "--fork", "sh", "-c", prepare, str(container.root), *init["command"])
    await container.issue_token(pod["serviceAccountName"])
    assert not container.passes(spec["startupProbe"])
    proxy = container.start(spec["securityContext"]["capabilities"]["add"])
    await node.reaches("exta", "primary:30080", "r1:8080/masq")
    await node.declare("endpoints web r2 ports=8080/tcp")
    await node.reaches("l1", "vip10:80", "r2:8080/client")
    await eventually(lambda: [v for k, v in node.metrics().items() if k.startswith("rest_client_requests")], [8])
    assert all(container.passes(spec[probe]) for probe in ("startupProbe", "readinessProbe", "livenessProbe"))
    assert not re.search("WARN|ERROR", proxy.log())

    # A new account makes the old token worthless.
    await request(node, "DELETE", f"{ACCOUNTS}/{pod['serviceAccountName']}")
    await request(node, "POST", ACCOUNTS, {"metadata": {"name": pod["serviceAccountName"]}})
    await container.issue_token(pod["serviceAccountName"])
    node.cluster.stop("kube-apiserver")
    await node.cluster.start()
    await node.declare("endpoints web r3 ports=8080/tcp")
    await node.reaches("l1", "vip10:80", "r3:8080/client")
    # The first process of a container gets no signal that it does not handle.
    proxy.terminate()
    await proxy.says("the rules stay in place")


async def test_the_image_works_with_what_kubeadm_installs(node: Node) -> None:
    documents = [
        {
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": plan.API_ADDRESS, "bindPort": PORT},
            "nodeRegistration": {"name": plan.NODE_NAME, "criSocket": f"unix://{node.folder}/absent"},
        },
        {
            "kind": "ClusterConfiguration",
            "kubernetesVersion": (await node.run("kubeadm", "version", "-o", "short")).strip(),
            "networking": {"podSubnet": ",".join(plan.CLUSTER_CIDR.values())},
            "controllerManager": {"extraArgs": [{"name": "node-cidr-mask-size-ipv6", "value": "48"}]},
        },
    ]
    settings = node.folder / "kubeadm.yaml"
    settings.write_text("\n---\n".join(json.dumps({"apiVersion": "kubeadm.k8s.io/v1beta4"} | d) for d in documents))
    phase = ["init", "phase", "addon", "kube-proxy", f"--config={settings}", f"--kubeconfig={node.cluster.kubeconfig}"]
    assert await node.start("kubeadm", *phase).wait(PATIENCE) == 0

    pod = (await request(node, "GET", COLLECTIONS["DaemonSet"] + "/kube-proxy"))["spec"]["template"]["spec"]
    files = (await request(node, "GET", "/api/v1/namespaces/kube-system/configmaps/kube-proxy"))["data"]
    (spec,) = pod["containers"]
    container = Container(node, spec, files)
    await container.issue_token(pod["serviceAccountName"])
    # Its pod is privileged, but kubeadm's conntrack limit is the whole machine's and must not be set.
    proxy = container.start(["NET_ADMIN"])
    await node.reaches("exta", "primary:30080", "r1:8080/masq")
    await node.declare("endpoints web r2 ports=8080/tcp")
    await node.reaches("l1", "vip10:80", "r2:8080/client")
    assert await node.outcomes("l1", "vip20:80") == {"dropped"}
    assert [node.get(*page)[0] for page in ((10256, "/healthz"), (10256, "/readyz"), (10249, "/metrics"))] == [200] * 3
    complaints = re.findall("(?:WARN|ERROR) (.*)", proxy.log())
    assert [line for line in complaints if not re.match("unlike in iptables mode|.*cannot set /", line)] == []
