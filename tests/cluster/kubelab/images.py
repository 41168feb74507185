"""The images, as archives that the nodes import: no registry is within reach."""

import asyncio
import json
import os
import re
import shutil
from pathlib import Path

from netlab.netns import Namespace

from . import HOME, SOURCE, machine
from .manual import IMAGE, Manual

NEXT_IMAGE = "localhost/lab/nftsvc:2"
PAUSE = "registry.k8s.io/pause:3.10"
# kubeadm is told of these.
REPOSITORY, DNS_TAG = "localhost", "lab"


def _program(name: str) -> Path:
    return Path(shutil.which(name) or name)


async def build_all(space: Namespace, manual: Manual, kubernetes: str) -> None:
    (HOME / "images").mkdir()
    os.environ["STORAGE_DRIVER"] = "vfs"
    os.environ["CONTAINERS_HELPER_BINARY_DIR"] = os.environ["RUNTIME_ROOT"] + "/usr/lib/podman"
    policy = HOME / ".config/containers/policy.json"
    policy.parent.mkdir(parents=True)
    policy.write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))

    async def export(image: str, name: str) -> None:
        archive = HOME / "images" / (re.sub(r"\W", "-", name) + ".tar")
        await machine.run(space, "buildah", "push", "--quiet", image, f"docker-archive:{archive}:{name}")

    async def build(name: str, files: dict[str, Path], links: dict[str, str]) -> None:
        """The first file is the entry point."""
        root = HOME / "tmp" / re.sub(r"\W", "-", name)
        for inside, source in files.items():
            (root / inside[1:]).parent.mkdir(parents=True, exist_ok=True)
            await asyncio.to_thread(shutil.copy, source, root / inside[1:])
        for inside, target in links.items():
            (root / inside[1:]).symlink_to(target)
        recipe = root.with_suffix(".Containerfile")
        recipe.write_text(f'FROM scratch\nCOPY . /\nENTRYPOINT ["{next(iter(files))}"]\n')
        await machine.run(space, "buildah", "build", "--quiet", f"--file={recipe}", f"--tag={name}", str(root))
        await export(name, name)

    async def ours() -> None:
        await manual.follow("build")
        await export(IMAGE, IMAGE)
        await export(IMAGE, NEXT_IMAGE)

    async def pod() -> None:
        program = HOME / "tmp/pod"
        flags = ["--edition=2024", "-Dwarnings", "-Ctarget-feature=+crt-static", "-Cstrip=symbols"]
        await machine.run(space, "rustc", *flags, "-o", str(program), str(SOURCE / "pod.rs"))
        await build("localhost/pod:lab", {"/pod": program}, {})
        await export("localhost/pod:lab", PAUSE)

    async def kube_proxy() -> None:
        iptables = _program("xtables-nft-multi")
        libraries = re.findall(r"(/\S+) \(0x", await machine.run(space, "ldd", str(iptables)))
        folder = next(Path(path).resolve().parent for path in libraries if "libxtables" in path)
        # What iptables loads as it runs.
        libraries += [*map(str, (folder / "xtables").iterdir()), str(folder / "libm.so.6")]
        files = {"/usr/local/bin/kube-proxy": _program("kube-proxy"), "/usr/sbin/xtables-nft-multi": iptables}
        names = [f"{family}tables{job}" for family in ("ip", "ip6") for job in ("", "-save", "-restore")]
        links = {f"/usr/sbin/{name}": iptables.name for name in names}
        await build(f"{REPOSITORY}/kube-proxy:{kubernetes}", files | {path: Path(path) for path in libraries}, links)

    # One at a time: they would only wait for the lock of buildah's store.
    await ours()
    await pod()
    await kube_proxy()
    await build(f"{REPOSITORY}/coredns:{DNS_TAG}", {"/coredns": _program("coredns")}, {})
