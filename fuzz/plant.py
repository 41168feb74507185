#!/usr/bin/env python3
"""Plants faults in a copy of the compiler, and fails unless the seeded fuzz targets catch every one."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "target" / "planted"
TARGETS = {"packets": "compiled_tables_do_what", "histories": "histories_in_memory"}

# The fault: its file, the right «expression» in its context, and the wrong one.
FAULTS = {
    "A Local policy takes remote endpoints": ("plan/selection.rs", "|| «endpoint.is_local()»", "true"),
    "Draining endpoints never serve": ("plan/selection.rs", "«in_reach(Readiness::Draining)»", "Endpoints::new()"),
    "Incomplete hints count": ("plan/selection.rs", "«hints(endpoint).is_empty()»", "false"),
    "A single endpoint can be missed": ("layout/pickers.rs", "(«1»..=LADDER)", "2"),
    "The ninth endpoint gets nothing": ("layout/pickers.rs", "if slots > «LADDER» =>", "LADDER + 1"),
    "Affinity draws unevenly": ("layout/affinity.rs", "numgen::random(«left»)", "count"),
    "The mark bit stays set": ("layout/masquerade.rs", "xor(«1 << bit»)", "0"),
    "A hairpin is not masqueraded": ("layout/masquerade.rs", "translated = Rule::new().when(ct::STATUS.any_of(«CtStatus::DNAT»))", "CtStatus::SNAT"),
    "Source ranges are one bit too wide": ("layout/terms.rs", "original_saddr().and(«it.netmask()»)", "it.supernet().unwrap_or(it).netmask()"),
    "An external IP takes a cluster IP": ("plan/claims.rs", "«*other < claim»", "other.1 < claim.1"),
    "A conflict's loser never takes over": (
        "plan/claims.rs",
        "-= 1;\n                self.handed_over.extend((«place == 0»)",
        "false",
    ),
    "A shared element goes too early": ("layout/shape.rs", "|| «before + more == 0»", "*more < 0"),
    "A replaced endpoint is not written": ("layout/elements.rs", "«except.next() != Some(it.1)»", "except.next().is_none()"),
    "A change forgets affinity": ("layout/placement.rs", "known = «self.ids.get(&key).or_else(|| earlier.ids.get(&key))»", "None"),
    "A restart reuses affinity ids": ("layout/v1.rs", "«state.and_then(|it| it.get(&1))»", "None"),
    "A change of the node is ignored": ("compiler/stage.rs", "«self.planner.desired.touch_all(self.committed.routes.keys())»", "()"),
    "The feed leaves out a change of hairpins": ("plan/route.rs", "«(were_read || it.was_adopted)»", "true"),
}  # fmt: skip

SWITCH = """
fn planted(number: usize) -> bool {
    static CHOSEN: std::sync::LazyLock<Option<usize>> =
        std::sync::LazyLock::new(|| std::env::var("PLANTED").ok()?.parse().ok());
    *CHOSEN == Some(number)
}
"""


def plant() -> None:
    """All at once, each behind a switch, so that one build serves."""
    skipped = shutil.ignore_patterns(".git", "target", "fuzz")
    shutil.copytree(ROOT, WORK, ignore=skipped, dirs_exist_ok=True)
    source = WORK / "crates/nftsvc/src"
    with (source / "lib.rs").open("a") as lib:
        lib.write(SWITCH)
    for number, (name, (file, place, wrong)) in enumerate(FAULTS.items()):
        before, right, after = re.split("[«»]", place)
        text = (source / file).read_text()
        if text.count(before + right + after) != 1:
            sys.exit(f"{name}: {file} does not have {place} exactly once")
        switched = f"(if crate::planted({number}) {{ {wrong} }} else {{ {right} }})"
        (source / file).write_text(text.replace(before + right + after, before + switched + after))


def failing_seed(test: str, fault: int | None) -> str | None:
    command = ["cargo", "test", "--package=semantics", "--test=seeded", test]
    env = os.environ | {"PLANTED": str(fault)}
    done = subprocess.run(command, cwd=WORK, env=env, capture_output=True, text=True, check=False)
    if seed := re.search(r"seed (\d+) fails", done.stdout):
        return seed[1]
    if "1 passed" not in done.stdout:
        sys.exit(done.stdout + done.stderr)
    return None


def first_catch(fault: int | None) -> str | None:
    for target, test in TARGETS.items():
        if seed := failing_seed(test, fault):
            return f"`{target}`, seed {seed}"
    return None


def main() -> None:
    plant()
    if catch := first_catch(None):
        sys.exit(f"fails without a fault: {catch}")
    print("| Fault | Caught by |\n| --- | --- |")
    missed = False
    for number, name in enumerate(FAULTS):
        catch = first_catch(number)
        missed |= catch is None
        print(f"| {name} | {catch or 'MISSED'} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
