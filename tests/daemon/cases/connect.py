"""Reaching the API server. Each kubeconfig is also given to kube-proxy, which must fare the same."""

import base64
import json
import re
import shutil

from netlab import Json
from netlab.addresses import API_ADDRESS
from netlab.api import PORT

from .node import Node, Proxy, eventually
from .relays import AUTHORITY, LOGIN_IN_URL, SERVER, Certificates, http_tunnel, kubeconfig, relay, socks5

CLIENT = "extendedKeyUsage=clientAuth"


async def verdict(proxy: Proxy, success: str, failure: str) -> str:
    """Nothing if it has synced, and else the line that says why not."""

    def lines() -> list[str]:
        return re.findall(f".*(?:{success}|{failure}).*", proxy.log())

    await eventually(lambda: bool(lines()) or proxy.status() is not None, True)
    proxy.kill()
    line = [*lines(), proxy.log()][0]
    return "" if success in line else line


async def both_fare(node: Node, refusal: str, setting: str, *flags: str, variables: tuple[str, ...] = ()) -> None:
    """With `refusal`, nftsvc must say that and kube-proxy must fail too. Without, both must sync."""
    arguments = [f"--config={node.config(setting)}", *flags]
    ours = await verdict(node.start("env", *variables, "nftsvc", "run", *arguments), "in place", "cannot follow")
    assert refusal in ours if refusal else not ours, ours
    proxy = node.start("env", *variables, "kube-proxy", *arguments)
    theirs = await verdict(proxy, "Caches are synced", "Failed to watch")
    assert bool(theirs) == bool(refusal), theirs


async def test_servers_are_trusted_as_kube_proxy_trusts_them(node: Node) -> None:
    made = Certificates(node.folder)
    made.issue("ca", "ca", AUTHORITY)
    made.issue("self", "self", f"{SERVER}\n{AUTHORITY}")
    for name in ("server", "sibling"):
        made.issue(name, "ca", SERVER)
    made.issue("child", "server", SERVER)
    made.issue("expired", "expired", f"{SERVER}\n{AUTHORITY}", days=-1)
    made.issue("client", "ca", SERVER.replace("serverAuth", "clientAuth"))
    bundle = b"".join((node.folder / f"{name}.crt").read_bytes() for name in ("self", "server"))
    cases: list[tuple[str, str, Json, str]] = [
        ("server", "ca.crt", {"tls-server-name": ""}, ""),
        ("server", "server.crt", {}, ""),
        ("self", "self.crt", {"tls-server-name": "front.test"}, ""),
        ("server", "", {"certificate-authority-data": base64.encodebytes(bundle).decode()}, ""),
        ("expired", "", {"insecure-skip-tls-verify": True}, ""),
        ("server", "ca.crt", {"tls-server-name": "other.test"}, "not valid for name"),
        ("self", "self.crt", {"tls-server-name": "other.test"}, "not valid for name"),
        ("expired", "expired.crt", {}, "Expired"),
        ("client", "client.crt", {}, "InvalidPurpose"),
        ("sibling", "server.crt", {}, "UnknownIssuer"),
        ("child", "server.crt", {}, "UnknownIssuer"),
        ("self", "ca.crt", {}, "invalid peer certificate"),
        ("server", "", {}, "UnknownIssuer"),
    ]
    for served, authority, more, refusal in cases:
        async with relay(node, made.serving(served)) as front:
            cluster = {"server": f"https://{front.address}", "certificate-authority": authority}
            await both_fare(node, refusal, kubeconfig(node, cluster | more))


async def test_client_certificates_may_be_v1_come_from_a_plugin_and_rotate(node: Node) -> None:
    made = Certificates(node.folder)
    made.issue("ca", "ca", AUTHORITY)
    made.issue("server", "ca", SERVER)
    made.issue("v1", "ca", "")
    made.issue("stranger", "stranger", CLIENT)
    assert "Version: 1" in made.openssl("x509 -in v1.crt -noout -text"), "this openssl makes no v1 certificate"
    async with relay(node, made.serving("server", client_authority="ca")) as front:
        cluster = {"server": f"https://{front.address}", "certificate-authority": "ca.crt"}

        def setting(certificate: str, key: str) -> str:
            return kubeconfig(node, cluster, {"client-certificate": certificate, "client-key": key})

        await both_fare(node, "", setting("v1.crt", "v1.key"))
        issued = {
            "clientCertificateData": (node.folder / "v1.crt").read_text(),
            "clientKeyData": (node.folder / "v1.key").read_text(),
        }
        version = {"apiVersion": "client.authentication.k8s.io/v1beta1"}
        answer = json.dumps(version | {"kind": "ExecCredential", "status": issued})
        user = {"token": "", "exec": version | {"command": "printf", "args": ["%s", answer]}}
        # Without the lab's token, the request gets past the front and no further.
        await node.launch(kubeconfig(node, cluster, user)).says("system:anonymous")
        node.proxies[-1].kill()
        await both_fare(node, "not the key of the client certificate", setting("v1.crt", "stranger.key"))

        proxy = node.launch(setting("stranger.crt", "stranger.key"))
        await proxy.says("cannot follow")
        shutil.copy(node.folder / "v1.crt", node.folder / "stranger.crt")
        await proxy.says("going on with the previous credentials")
        shutil.copy(node.folder / "v1.key", node.folder / "stranger.key")
        await proxy.says("the rules are in place")


async def test_a_proxy_is_used_and_carries_one_connection(node: Node) -> None:
    made = Certificates(node.folder)
    made.issue("proxy", "proxy", f"{SERVER}\n{AUTHORITY}")
    trusted = [node.folder / "proxy.crt", node.cluster.kubeconfig.with_name("apiserver.crt")]
    (node.folder / "both.crt").write_text("".join(path.read_text() for path in trusted))
    # Only the proxy knows that name.
    cluster: Json = {"server": f"https://api.test:{PORT}", "tls-server-name": API_ADDRESS}
    for scheme, greeting in [("http", http_tunnel), ("socks5", socks5)]:
        async with relay(node, None, greeting) as proxy:
            url = f"{scheme}://{LOGIN_IN_URL}@{proxy.address}"
            await both_fare(node, "", kubeconfig(node, cluster | {"proxy-url": url}))
            await both_fare(node, "", kubeconfig(node, cluster), variables=(f"HTTPS_PROXY={url}",))
    # A proxy that is down is not passed by, and one that is not wanted is not asked.
    await both_fare(node, f"through the proxy socks5://{proxy.address}", kubeconfig(node, {"proxy-url": url}))
    await both_fare(node, "", kubeconfig(node, {}), variables=(f"HTTPS_PROXY={url}", f"NO_PROXY={API_ADDRESS}/24"))
    assert not any("p%40ss" in daemon.log() for daemon in node.proxies[::2])

    async with relay(node, made.serving("proxy"), http_tunnel) as proxy:
        cluster |= {"proxy-url": f"https://{LOGIN_IN_URL}@{proxy.address}", "certificate-authority": "both.crt"}
        await node.nftsvc(kubeconfig(node, cluster))
        await node.declare("endpoints web r2 ports=8080/tcp")
        await node.reaches("l1", "vip10:80", "r2:8080/client")
        await eventually(node.requests, 8)
        assert proxy.connections == 1


async def test_master_supplies_the_server_and_flags_may_be_spelt_as_for_kube_proxy(node: Node) -> None:
    flags = [f"--master=https://{API_ADDRESS}:{PORT}", "--logging_format=text", "--version=false", "--write-config-to="]
    await both_fare(node, "", kubeconfig(node, {"server": None}), *flags, "")
    await both_fare(node, "server: it is missing", kubeconfig(node, {"server": ""}))
