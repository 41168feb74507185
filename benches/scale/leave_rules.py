"""Runs kube-proxy in this network namespace until its rules are there, and leaves them.

For the benchmark of direct return: leave_rules.py MODE SERVICES ADDRESS=POD..., with a load balancer for each pair.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cluster
from apiserver import ApiServer

LIMIT = 120  # seconds


def _balancer(index: int, address: str, pod: str) -> list[cluster.Object]:
    service, endpoints = cluster.service(index, mixed=False), cluster.endpoint_slice(index, [pod])
    service["spec"] |= {"type": "LoadBalancer", "externalTrafficPolicy": "Cluster"}
    service["status"]["loadBalancer"]["ingress"] = [{"ip": address, "ipMode": "VIP"}]
    for ports in (service["spec"]["ports"], endpoints["ports"]):
        ports.append(ports[0] | {"name": "udp", "protocol": "UDP"})
    return [service, endpoints]


def main(mode: str, services: int, pairs: list[list[str]], folder: Path) -> None:
    objects = cluster.objects(services, 5, mixed=False)
    for index, (address, pod) in enumerate(pairs, services):
        objects += _balancer(index, address, pod)
    (folder / "kubeconfig").write_text(json.dumps(ApiServer(objects).kubeconfig()))
    (folder / "config.json").write_text(json.dumps(cluster.proxy_config(mode, str(folder / "kubeconfig"))))
    listing = ["iptables-save"] if mode == "iptables" else ["nft", "list", "ruleset"]
    with subprocess.Popen(["kube-proxy", f"--config={folder}/config.json"], stderr=subprocess.DEVNULL) as proxy:
        try:
            end = time.monotonic() + LIMIT
            while pairs[-1][1] not in subprocess.check_output(listing, text=True):
                if proxy.poll() is not None or time.monotonic() > end:
                    sys.exit(f"kube-proxy wrote no rules in {mode} mode")
                time.sleep(1)
        finally:
            proxy.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="rules-") as home:
        main(sys.argv[1], int(sys.argv[2]), [pair.split("=") for pair in sys.argv[3:]], Path(home))
