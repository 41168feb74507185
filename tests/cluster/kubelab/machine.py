"""Keeps the lab from changing the machine, and runs its commands."""

import asyncio
import os
import subprocess
import tempfile
from pathlib import Path

from netlab import LabError, netns
from netlab.netns import Namespace
from netlab.process import Process

from . import HOME

_COMMAND_SECONDS = 120  # it bounds only how long a failure takes


def isolate() -> None:
    """From here on the machine's network is out of reach, and its files are read-only."""
    netns.leave_host()
    netns.mount_own_bpf()
    # kubeadm looks for the Node that has its machine's name.
    netns.take_own_hostname("n1")
    for folder in ("/run", "/var/lib"):
        subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder], check=True)
    for folder in ("/", "/sys"):
        subprocess.run(["mount", "-o", "remount,bind,ro", folder], check=True)
    (HOME / "tmp").mkdir(parents=True)
    os.chdir(HOME)

    programs = [os.environ["K8S_BIN"], os.environ["CLUSTER_BIN"], os.environ["RUNTIME_ROOT"] + "/usr/bin"]
    os.environ["PATH"] = os.pathsep.join([*programs, *os.get_exec_path(), "/usr/sbin", "/sbin"])
    os.environ.setdefault("RUSTUP_HOME", str(Path.home() / ".rustup"))
    # kubectl, helm and buildah must find nothing of the user's.
    for name in [name for name in os.environ if name.startswith(("XDG_", "HELM_", "KUBE"))]:
        del os.environ[name]
    os.environ["HOME"] = str(HOME)
    os.environ["TMPDIR"] = tempfile.tempdir = str(HOME / "tmp")


async def run(space: Namespace, *argv: str) -> str:
    """Returns what the command wrote, and raises if it failed."""
    with tempfile.NamedTemporaryFile("r") as output:
        process = Process(space, argv, Path(output.name))
        try:
            status = await process.wait(_COMMAND_SECONDS)
        finally:
            process.kill()
        text = await asyncio.to_thread(output.read)
    if status != 0:
        raise LabError(f"{' '.join(argv)}\n{'did not end' if status is None else f'exited with {status}'}:\n{text}")
    return text
