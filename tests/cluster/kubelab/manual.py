"""The commands of docs/install.md: each block that has a name after its `sh`."""

import os
import re

from netlab.netns import Namespace

from . import CHECKOUT, HOME, machine

IMAGE = "localhost/lab/nftsvc:1"


class Manual:
    def __init__(self, space: Namespace) -> None:
        self._space = space
        text = (CHECKOUT / "docs/install.md").read_text()
        self._blocks = dict(re.findall(r"^```sh (\S+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
        self.unused = set(self._blocks)
        (HOME / "deploy").symlink_to(CHECKOUT / "deploy")

    async def follow(self, *names: str) -> str:
        variables = [f"IMAGE={IMAGE}", f"BINARY={os.environ['NFTSVC_STATIC']}", "NODES=n1"]
        output = ""
        for name in names:
            self.unused.discard(name)
            output += await machine.run(
                self._space, "env", *variables, "bash", "-eo", "pipefail", "-c", self._blocks[name]
            )
        return output
