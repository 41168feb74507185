"""Programs that were written against a release's flags, JSON, routes and metrics keep working."""

import asyncio
import http.client
import json
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import flags
from cases.node import Node, eventually
from netlab import addresses as plan
from rig import HEALTH_CHECK_PORT, Release, explain, our_program, program_node, socket_lb_flags, status, walk

# In this order, since some metrics appear only once the health port has been asked.
_SERVERS = [(plan.NODE["primary"][4], HEALTH_CHECK_PORT), ("127.0.0.1", 10256), ("127.0.0.1", 10249)]


async def command_lines_are_accepted(release: Release) -> None:
    lines = await asyncio.to_thread(flags.accepted_lines, release.program, release.source)
    # A hidden flag and a hidden alias, to show that the search finds such.
    assert {("run", "--feature-gates=1"), ("cleanup", "--rebuild")} <= lines
    assert not flags.accepts(our_program(), ("run", "--no-such-flag"))
    refused = [" ".join(line) for line in sorted(lines) if not flags.accepts(our_program(), line)]
    assert not refused, "no longer accepted:\n" + "\n".join(refused)


async def outputs_keep_their_shape(release: Release, node: Node) -> None:
    # Any string in the release's source that could be a route. The servers say which are.
    texts = "".join(path.read_text() for path in release.source.rglob("*.rs"))
    paths = sorted({"/", *re.findall(r'"(/[\w/.-]+)"', texts)})
    promised = await _observe(node, release.program, paths)
    for part in ("status.", "explain.", "/configz.", "/healthz.", "/metrics: nftsvc_endpoint_connections_total"):
        assert any(part in fact for fact in promised), f"nothing was seen of the release's {part}"
    gone = promised - await _observe(node, our_program(), paths)
    assert not gone, "no longer true:\n" + "\n".join(sorted(gone))


async def _observe(node: Node, program: Path, paths: list[str]) -> set[str]:
    """Runs the daemon from an empty kernel, and returns what it shows, one fact in each sentence."""
    daemon = await program_node(node, program, "run", *socket_lb_flags(node))
    await eventually(lambda: [node.get(port, "/healthz", address)[0] for address, port in _SERVERS], [200] * 3)
    facts = {fact for server in _SERVERS for path in paths for fact in _route(node, server, path)}
    facts.update(_fields("status", await status(node, program)))
    facts.update(_fields("explain", await explain(node, program, "--trace")))
    assert daemon and await daemon.stop() == 0
    await node.run(str(program), "cleanup")
    return facts


def _route(node: Node, server: tuple[str, int], path: str) -> Iterator[str]:
    with closing(http.client.HTTPConnection(*server, timeout=60)) as connection:
        with node.space.entered():
            connection.connect()
        connection.request("GET", path)
        response = connection.getresponse()
        body = response.read().decode()
    # A health-check port answers on every path alike.
    if response.status == 404 or (server[1] == HEALTH_CHECK_PORT and path != "/"):
        return
    route, form = f":{server[1]}{path}", response.headers.get_content_type()
    yield f"{route} answers {response.status} with {form}"
    yield from (f"{route} has the header {name.lower()}" for name in response.headers)
    if form == "application/json":
        yield from _fields(route, json.loads(body))
    elif "# TYPE" in body:
        yield from _metrics(route, body)
    else:
        yield f"{route} says {body!r}"


def _fields(name: str, document: object) -> Iterator[str]:
    for path, value in walk(document):
        field = re.sub(r"\[\d+\]", "[]", path).removeprefix("[]")
        yield f"{name}{field} can be of type {type(value).__name__}"


def _metrics(route: str, text: str) -> Iterator[str]:
    for name, kind in re.findall(r"^# TYPE (\S+) (\S+)", text, re.MULTILINE):
        yield f"{route}: {name} is a {kind}"
    for name, labels in re.findall(r"^(\w+)(?:\{(.*)\})? ", text, re.MULTILINE):
        yield f"{route}: {name} has samples"
        for label in re.findall(r'(\w+)="(?:[^"\\]|\\.)*"', labels):
            yield f"{route}: {name} has the label {label}"
