#!/usr/bin/env python3
"""Plants faults in a copy of the compiler, and fails unless the seeded fuzz targets catch every one.

With words as arguments, only the faults whose names contain one of them are tried.
"""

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
    "Draining endpoints never serve": ("plan/selection.rs", "endpoint.readiness <= «Readiness::Draining»", "Readiness::Ready"),
    "Incomplete hints count": ("plan/selection.rs", "«hints(endpoint).is_empty()»", "false"),
    "A single endpoint can be missed": ("layout/pickers.rs", "(«1»..=LADDER)", "2"),
    "The ninth endpoint gets nothing": ("layout/pickers.rs", "if slots > «LADDER» =>", "LADDER + 1"),
    "Affinity draws unevenly": ("layout/affinity.rs", "numgen::random(«left»)", "self.taken.iter().map(|it| it.1).sum()"),
    "The mark bit stays set": ("layout/masquerade.rs", "xor(«1 << bit»)", "0"),
    "A hairpin is not masqueraded": ("layout/masquerade.rs", "translated = Rule::new().when(ct::STATUS.any_of(«CtStatus::DNAT»))", "CtStatus::SNAT"),
    "Source ranges are one bit too wide": ("layout/terms.rs", "source.and(«it.netmask()»)", "it.supernet().unwrap_or(it).netmask()"),
    "An external IP takes a cluster IP": ("plan/claims.rs", "«*other < claim»", "other.1 < claim.1"),
    "A conflict's loser never takes over": (
        "plan/claims.rs",
        "-= 1;\n                self.handed_over.extend((«place == 0»)",
        "false",
    ),
    "A shared element goes too early": ("layout/shape.rs", "|| «before + more == 0»", "*more < 0"),
    "A replaced endpoint is not written": ("layout/elements.rs", "«except.next() != Some(it.1)»", "except.next().is_none()"),
    "A change forgets affinity": ("layout/placement.rs", "known = «seats::restored(self.seats(port), earlier.seats(port), first)»", "Vec::new()"),
    "A restart reuses affinity ids": ("layout/decode/mod.rs", "«last_id.unwrap_or(0)»", "0"),
    "A vacant seat keeps its clients": ("layout/affinity.rs", "vacant: «seats.iter().filter(is_vacant).map(|it| it.id).collect()»", "Vec::new()"),
    "A change of the node is ignored": ("compiler/stage.rs", "«self.planner.desired.touch_all(self.committed.routes.keys())»", "()"),
    "The feed leaves out a change of hairpins": ("plan/change.rs", "«(were_read || it.was_adopted)»", "true"),
    "Backups serve at once": ("plan/selection.rs", "(it.readiness, «it.is_backup»)", "false"),
    "Weights are ignored": ("plan/pools.rs", "«weights().map_or(Choice::Random, Choice::Weighted)»", "Choice::Random"),
    "A range beats a port": ("layout/keys.rs", "(«tier != Tier::Port», tier == Tier::Address", "tier == Tier::Port"),
    "A shifted range has one port": ("layout/tier.rs", "port.saturating_add(«self.offset»)", "0"),
    "Overlapping ranges are no conflict": ("plan/claims.rs", "«self.losers == 0 && !to.is_range()»", "self.losers == 0"),
    "A host port spares pods": ("plan/masquerade.rs", "own.masquerades_pods = «true»", "false"),
    "A restart forgets source addresses": ("layout/decode/mod.rs", "«AddressMap::sources(piece.lookup()).get(self.table, piece.slot(0))»", "None"),
    "A node port claims a range's packets": ("layout/arrival.rs", "«shape.optional.iter().any(is_wide)»", "false"),
    "A draining endpoint loses its counter": ("plan/pools.rs", "if «inputs.config.count_connections»", "false"),
}  # fmt: skip

SWITCH = """
fn planted(number: usize) -> bool {
    static CHOSEN: std::sync::LazyLock<Option<usize>> =
        std::sync::LazyLock::new(|| std::env::var("PLANTED").ok()?.parse().ok());
    *CHOSEN == Some(number)
}
"""


def check_places() -> None:
    for name, (file, place, _) in FAULTS.items():
        if (ROOT / "crates/nftsvc/src" / file).read_text().count(re.sub("[«»]", "", place)) != 1:
            sys.exit(f"{name}: {file} does not have {place} exactly once")


def plant() -> None:
    """All at once, each behind a switch, so that one build serves."""
    skipped = shutil.ignore_patterns(".git", "target", "fuzz")
    shutil.copytree(ROOT, WORK, ignore=skipped, dirs_exist_ok=True)
    source = WORK / "crates/nftsvc/src"
    with (source / "lib.rs").open("a") as lib:
        lib.write(SWITCH)
    for number, (file, place, wrong) in enumerate(FAULTS.values()):
        before, right, after = re.split("[«»]", place)
        text = (source / file).read_text()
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
    check_places()
    if sys.argv[1:] == ["--check"]:
        return
    plant()
    if catch := first_catch(None):
        sys.exit(f"fails without a fault: {catch}")
    print("| Fault | Caught by |\n| --- | --- |")
    missed = False
    for number, name in enumerate(FAULTS):
        if not any(word in name for word in sys.argv[1:] or [""]):
            continue
        catch = first_catch(number)
        missed |= catch is None
        print(f"| {name} | {catch or 'MISSED'} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
