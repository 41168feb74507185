"""A cgroup for the clients, for proxies that balance at connect()."""

import os
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from tempfile import mkdtemp

from . import LabError
from .netns import Namespace, socket_type

_BATCH = 64

# A socket stays in the cgroup of the process that made it, so only this small one has to be there.
_SOCKET_MAKER = f"""
import ctypes, signal, socket
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)  # it ends when the lab hangs up
lab = socket.socket(fileno=0)
while (order := socket.recv_fds(lab, 2, 1))[0]:
    (family, kind), [space] = order[:2]
    assert ctypes.CDLL(None).setns(space, 0) == 0
    made = [socket.socket(family, kind).detach() for _ in range({_BATCH})]
    socket.send_fds(lab, [b"."], made)
    for descriptor in (space, *made):
        socket.close(descriptor)
"""


def own_cgroup() -> Path:
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    roots = [fields[1] for fields in mounts if fields[2] == "cgroup2"]
    own = [line[3:] for line in Path("/proc/self/cgroup").read_text().splitlines() if line.startswith("0::")]
    if not roots or not own:
        raise LabError("--cgroup needs a mounted cgroup2 file system")
    return Path(roots[0] + own[0])


class Cgroup:
    """A new cgroup below `parent` or the lab's own, and a supply of sockets that belong to it."""

    def __init__(self, parent: Path | None = None) -> None:
        try:
            self.path = Path(mkdtemp(prefix="lab-", dir=parent or own_cgroup()))
        except OSError as error:
            raise LabError(f"cannot make a cgroup: {error.strerror}; --cgroup needs real root") from error
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._maker = subprocess.Popen([sys.executable, "-ISc", _SOCKET_MAKER], stdin=theirs.fileno())
        self._stock: dict[tuple[Namespace, int, int], list[int]] = defaultdict(list)
        (self.path / "cgroup.procs").write_text(str(self._maker.pid))

    def close(self) -> None:
        for descriptors in self._stock.values():
            for descriptor in descriptors:
                os.close(descriptor)
        self._channel.close()
        self._maker.wait()
        self.path.rmdir()

    def socket(self, space: Namespace, address: str, protocol: str) -> socket.socket:
        """Like `Namespace.socket`."""
        family, kind = socket_type(address, protocol)
        stock = self._stock[space, family, kind]
        if not stock:
            socket.send_fds(self._channel, [bytes([family, kind])], [space.fileno()])
            stock += socket.recv_fds(self._channel, 1, _BATCH)[1]
        if not stock:
            raise LabError("the process that makes sockets in the cgroup has failed")
        return socket.socket(family, kind, fileno=stock.pop())
