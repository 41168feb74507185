"""Finds the command lines that a release accepts, by asking its program."""

import re
import string
import subprocess
from collections.abc import Iterator
from pathlib import Path

Line = tuple[str, ...]

# Each flag is tried with the first of these that it takes.
_VALUES = ("1", "10.0.0.1", "10.0.0.1:80", "a/b", "a")


def _ask(program: Path, line: Line) -> subprocess.CompletedProcess[str]:
    """The parser stops at the first word that it refuses, or else at `--help`, so no command runs."""
    return subprocess.run([program, *line, "--help"], capture_output=True, text=True, timeout=60, check=False)


def accepts(program: Path, line: Line) -> bool:
    return _ask(program, line).returncode == 0


def _words(source: Path) -> set[str]:
    """What might name a hidden flag, an alias or a command: the strings and fields of the files that use clap."""
    texts = [text for path in source.rglob("*.rs") if "clap" in (text := path.read_text())]
    found = re.findall(r'"([a-z][a-z0-9-]*)"|#\[arg\(.*\n\s*(?:pub )?(\w+):', "\n".join(texts))
    return {literal or field.replace("_", "-") for literal, field in found}


def _choices(help_text: str, flag: str) -> list[str]:
    """The values that the help lists for a flag, in either of its two styles."""
    entries = re.split(r"\n(?= {2,6}-)", help_text)
    entry = "".join(entry for entry in entries if re.match(rf" *(-\w, )?{flag}[ ,]", entry))
    inline = "".join(re.findall(r"\[possible values: (.*)\]", entry))
    return re.findall(r"[\w-]+", inline) + re.findall(r"^ +- ([\w-]+):", entry, re.MULTILINE)


def _uses(program: Path, command: Line, flag: str, help_text: str) -> Iterator[Line]:
    """The ways to use a flag that the program accepts. There are none if it lacks the flag."""
    alone = _ask(program, (*command, flag))
    if "unexpected argument" in alone.stderr:
        return
    choices = _choices(help_text, flag)
    value = next((value for value in (*choices, *_VALUES) if accepts(program, (*command, f"{flag}={value}"))), None)
    assert value or alone.returncode == 0, f"{flag} takes none of {_VALUES}: add one that it does"
    uses: list[Line] = [(flag,), (flag, flag)]
    if value:
        uses += [(flag, value), (flag, value, value), (f"{flag}={value}",) * 2]
        uses += [(f"{flag}={each}",) for each in (value, f"{value},{value}", *choices)]
    yield from (line for use in uses if accepts(program, line := (*command, *use)))


def accepted_lines(program: Path, source: Path) -> set[Line]:
    words = _words(source)
    listed = re.findall(r"^  ([a-z][\w-]*)", _ask(program, ()).stdout, re.MULTILINE)
    commands: list[Line] = [(word,) for word in {*words, *listed} if accepts(program, (word,))]
    lines = set(commands)
    for command in [(), *commands]:
        help_text = _ask(program, command).stdout
        flags = {f"--{word}" for word in [*words, *re.findall(r"--([a-z][a-z0-9-]*)", help_text)]}
        flags |= {f"-{letter}" for letter in string.ascii_letters}
        lines.update(line for flag in flags for line in _uses(program, command, flag, help_text))
    return lines
