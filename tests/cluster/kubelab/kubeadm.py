"""What `kubeadm init` leaves in a cluster: its settings, kube-proxy and CoreDNS."""

import json
import shutil
import subprocess
from pathlib import Path

from netlab.addresses import API_ADDRESS, CLUSTER_CIDR, SERVICE_CIDR
from netlab.api import PORT

from . import HOME, images

# kubeadm's own has settings that conda-forge's older CoreDNS lacks, and forwards to the outside.
COREFILE = ".:53 {\n health\n ready\n kubernetes cluster.local\n}\n"
NODE_ANNOTATIONS = {"kubeadm.alpha.kubernetes.io/cri-socket": f"unix://{HOME}/absent"}
PHASES = [("upload-config", "all"), ("addon", "kube-proxy"), ("addon", "coredns")]


def pose_as_control_plane(kubeconfig: Path) -> None:
    """`kubeadm upgrade` takes its credentials from /etc, which is read-only and may lack the folder."""
    (HOME / "etc/kubernetes").mkdir(parents=True)
    subprocess.run(["mount", "-t", "overlay", "overlay", "-o", f"lowerdir={HOME}/etc:/etc", "/etc"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/etc/kubernetes"], check=True)
    shutil.copy(kubeconfig, "/etc/kubernetes/admin.conf")


def write_settings(version: str) -> Path:
    documents = [
        {
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": API_ADDRESS, "bindPort": PORT},
            "nodeRegistration": {"name": "control-plane", "criSocket": f"unix://{HOME}/absent"},
        },
        {
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "ClusterConfiguration",
            "kubernetesVersion": version,
            "controlPlaneEndpoint": f"{API_ADDRESS}:{PORT}",
            "imageRepository": images.REPOSITORY,
            "dns": {"imageTag": images.DNS_TAG},
            "networking": {
                "podSubnet": ",".join(CLUSTER_CIDR.values()),
                "serviceSubnet": ",".join(SERVICE_CIDR.values()),
            },
            "controllerManager": {"extraArgs": [{"name": "node-cidr-mask-size-ipv6", "value": "48"}]},
        },
        {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            # These limits are the whole machine's.
            "conntrack": {"maxPerCore": 0, "min": 0},
        },
    ]
    path = HOME / "kubeadm.yaml"
    path.write_text("\n---\n".join(map(json.dumps, documents)))
    return path
