//! Sends real packets through commits that fall between any two lookups, with no race.
//!
//! The library commits some states, and each result is listed. One table then holds all of them. A
//! packet's conntrack mark counts its lookups down, and picks the copy of a set that each one sees.
//! Its source port sets the count. As in the kernel:
//!
//! - rules are those of the generation in which the packet entered the base chain;
//! - to those rules, a later chain is empty, a deleted map is empty and a deleted set is as it was;
//! - the one lookup that a commit interrupts may miss a key that is deleted and added again, as it
//!   does before Linux 6.17.

use std::collections::BTreeSet;
use std::fmt::Write;

use flood::cluster::{self, State};
use flood::judge::{Probe, Verdict};
use nftsvc::{Dataplane, Masquerade};
use testkit::net::{Network, Outcome};

use crate::listing::{Listing, Set};

const FAMILIES: [&str; 2] = ["ip", "ip6"];
const TICK: &str = "ct mark set ct mark map @steps";
/// Packets fill it, so it has no copies, and is there in every generation.
const NOTED: &str = "hostport-ips";
const FIRST_PORT: u16 = 10_000;

/// How many lookups are left in each phase but the last.
type Schedule = [u8; 4];

/// The table of one IP version through one or two commits.
#[derive(Clone)]
pub struct Recording {
    states: Vec<State>,
    family: &'static str,
    /// The generations, and between each two what the interrupted lookup sees.
    pub phases: Vec<Listing>,
}

/// A network whose node has a recording loaded.
pub struct Replay<'a> {
    recording: &'a Recording,
    network: Network,
    schedules: u16,
}

impl Recording {
    pub fn new(masquerade: Masquerade, version: usize, states: &[State]) -> Self {
        assert!((2..=3).contains(&states.len()));
        testkit::isolate();
        let family = FAMILIES[version];
        let mut dataplane = Dataplane::open(cluster::config(masquerade)).unwrap();
        let mut phases: Vec<Listing> = Vec::new();
        for (before, state) in [&State::default()].into_iter().chain(states).zip(states) {
            state.update(before, &mut dataplane);
            let transaction = dataplane.commit().unwrap().transaction().to_string();
            phases.extend(
                phases
                    .last()
                    .map(|last| last.after_deletions(family, &transaction)),
            );
            phases.push(Listing::read(family).with_departed(family, &transaction));
        }
        Self {
            states: states.into(),
            family,
            phases,
        }
    }

    /// Moves this thread to a new node.
    pub fn load(&self) -> Replay<'_> {
        testkit::isolate();
        let network = Network::new();
        let schedules = self.schedules();
        let (clock, sets, chains) = (clock(&schedules), self.sets(), self.chains());
        testkit::nft(&format!(
            "table {} replay {{\n{clock}{sets}{chains}}}",
            self.family
        ));
        Replay {
            recording: self,
            network,
            schedules: schedules.len().try_into().unwrap(),
        }
    }

    fn generations(&self) -> impl DoubleEndedIterator<Item = (usize, &Listing)> {
        self.phases.iter().enumerate().step_by(2)
    }

    /// Whether the set needs copies. A verdict map leads to the chains of one generation.
    fn varies(&self, name: &str) -> bool {
        let first = self.phases[0].sets.get(name);
        first.is_some_and(|set| set.declaration.contains("verdict"))
            || name != NOTED
                && self
                    .phases
                    .iter()
                    .any(|phase| phase.sets.get(name) != first)
    }

    fn is_step(&self, rule: &str) -> bool {
        rule.split(' ')
            .filter_map(|word| word.strip_prefix('@'))
            .any(|set| self.varies(set))
    }

    /// The set that the rules of `generation` see in `phase`.
    fn seen(&self, name: &str, generation: usize, phase: usize) -> Set {
        let mut set = self.phases[generation].sets[name].clone();
        for later in &self.phases[generation..=phase] {
            match later
                .sets
                .get(name)
                .filter(|same| same.handle == set.handle)
            {
                Some(same) => set = same.clone(),
                None if set.kind == "map" => set.elements.clear(),
                None => {}
            }
        }
        set
    }

    /// Points a rule or an element at the right copies. Every draw takes its highest slot.
    fn rename(&self, text: &str, generation: usize, phase: usize) -> String {
        let words: Vec<_> = text.split(' ').collect();
        let renamed = words.iter().enumerate().map(|(index, &word)| {
            match (&words[..index], &words[index..]) {
                ([.., "jump" | "goto"], _) if self.phases[generation].chains.contains_key(word) => {
                    format!("{word}-g{generation}")
                }
                ([.., "jump" | "goto"], _) => "empty".into(),
                (_, ["random", "mod", _, "map", ..]) => "inc".into(),
                ([.., "random", "mod"], [slots, "map", ..]) => {
                    format!("1 offset {}", slots.parse::<u32>().unwrap() - 1)
                }
                _ if word.strip_prefix('@').is_some_and(|set| self.varies(set)) => {
                    format!("{word}-g{generation}-p{phase}")
                }
                _ => word.into(),
            }
        });
        renamed.collect::<Vec<_>>().join(" ")
    }

    fn sets(&self) -> String {
        let noted = self.phases.iter().find_map(|it| it.sets.get(NOTED));
        let noted = noted.map(|it| format!("set {NOTED} {{\n{}\n}}\n", it.declaration));
        let mut text = noted.unwrap_or_default();
        for (generation, listing) in self.generations() {
            for name in listing.sets.keys().filter(|it| *it != NOTED) {
                let copies = (generation..self.phases.len())
                    .filter(|&phase| phase == 0 || self.varies(name));
                for phase in copies {
                    let Set {
                        kind,
                        declaration,
                        elements,
                        ..
                    } = self.seen(name, generation, phase);
                    let name = self.rename(&format!("@{name}"), generation, phase);
                    writeln!(text, "{kind} {} {{\n{declaration}", &name[1..]).unwrap();
                    if !elements.is_empty() {
                        let elements: Vec<_> = elements
                            .iter()
                            .map(|element| self.rename(element, generation, phase))
                            .collect();
                        writeln!(text, "elements = {{ {} }}", elements.join(", ")).unwrap();
                    }
                    text += "}\n";
                }
            }
        }
        text
    }

    fn chains(&self) -> String {
        let mut text = String::from("chain empty {\n}\n");
        for (generation, listing) in self.generations() {
            for (name, chain) in &listing.chains {
                writeln!(text, "chain {name}-g{generation} {{").unwrap();
                for rule in &chain.rules {
                    if !self.is_step(rule) {
                        writeln!(text, "{}", self.rename(rule, generation, generation)).unwrap();
                        continue;
                    }
                    text += "jump tick\n";
                    // The latest first, or a jump that returns in a later phase would be made again.
                    for phase in (generation..self.phases.len()).rev() {
                        writeln!(
                            text,
                            "{} {}",
                            self.during(phase, phase),
                            self.rename(rule, generation, phase)
                        )
                        .unwrap();
                    }
                }
                text += "}\n";
            }
        }
        for (name, chain) in &self.phases[0].chains {
            let Some(hook) = &chain.hook else { continue };
            writeln!(text, "chain {name} {{\n{hook}\njump tick").unwrap();
            for (generation, _) in self.generations() {
                writeln!(
                    text,
                    "{} goto {name}-g{generation}",
                    self.during(generation, generation + 1)
                )
                .unwrap();
            }
            text += "}\n";
        }
        text
    }

    /// The most steps that a packet can make in a chain, and in those that it leads to.
    fn longest(&self, listing: &Listing, chain: &str) -> usize {
        let rules = listing
            .chains
            .get(chain)
            .map_or(&[][..], |chain| &chain.rules);
        rules.iter().rev().fold(0, |rest, rule| {
            let after = |text: &String| match text.split(' ').collect::<Vec<_>>()[..] {
                [.., "jump", next] => rest + self.longest(listing, next),
                [.., "goto", next] => rest.max(self.longest(listing, next)),
                _ => rest,
            };
            let map = rule.split_once("vmap @").map(|(_, map)| map);
            let maps = self.phases.iter().filter_map(|phase| phase.sets.get(map?));
            let verdicts = maps.flat_map(|map| &map.elements).chain([rule]);
            usize::from(self.is_step(rule)) + verdicts.map(after).max().unwrap()
        })
    }

    /// Every way for the commits to fall among the steps, beginning with after the last one.
    fn schedules(&self) -> Vec<Schedule> {
        let paths = [
            ["prerouting", "forward", "postrouting"],
            ["output", "postrouting", "input"],
        ];
        let length = |hook: &str| -> usize {
            let on_hook = |line: &String| line.contains(&format!(" hook {hook} "));
            let chains = self.phases[0]
                .chains
                .iter()
                .filter(|(_, chain)| chain.hook.as_ref().is_some_and(on_hook));
            let longest = |name| {
                self.generations()
                    .map(|(_, listing)| self.longest(listing, name))
                    .max()
            };
            chains.map(|(name, _)| 1 + longest(name).unwrap()).sum()
        };
        let steps = paths
            .map(|path| path.map(length).iter().sum::<usize>())
            .into_iter()
            .max();
        // The first step is counted before it is made.
        let steps = u8::try_from(steps.unwrap() + 1).unwrap();
        let first_commit = (1..=steps)
            .rev()
            .flat_map(|old| [[old, 0, 0, 0], [old, 1, 0, 0]]);
        if self.states.len() == 2 {
            return first_commit.collect();
        }
        let second_commit = |[old, cut, ..]: Schedule| {
            (0..=steps - old)
                .rev()
                .flat_map(move |middle| [[old, cut, middle, 0], [old, cut, middle, 1]])
        };
        first_commit.flat_map(second_commit).collect()
    }

    /// A match on the mark, for these phases. The phase is the first byte that is not zero.
    fn during(&self, first: usize, last: usize) -> String {
        let lowest = if last + 1 < self.phases.len() {
            1 << (24 - 8 * last)
        } else {
            0
        };
        match (1_u64 << (32 - 8 * first)) - 1 {
            0 => "ct mark 0".into(),
            highest => format!("ct mark {lowest}-{highest}"),
        }
    }
}

/// Starts the countdown of a new flow, and has the chain `tick` make one step of it.
fn clock(schedules: &[Schedule]) -> String {
    let mark = |schedule: Schedule| u32::from_be_bytes(schedule);
    let mut steps = BTreeSet::new();
    for mut schedule in schedules.iter().copied() {
        while let Some(phase) = schedule.iter().position(|&left| left > 0) {
            let before = mark(schedule);
            schedule[phase] -= 1;
            if !steps.insert(format!("{before} : {}", mark(schedule))) {
                break;
            }
        }
    }
    let starts = (FIRST_PORT..)
        .zip(schedules)
        .map(|(port, &schedule)| format!("{port} : {}", mark(schedule)));
    let (starts, steps) = (
        Vec::from_iter(starts).join(", "),
        Vec::from_iter(steps).join(", "),
    );
    let start = "priority -150; ct status & confirmed == 0 ct mark set th sport map @starts";
    format!(
        "map starts {{ type inet_service : mark; elements = {{ {starts} }}; }}
        map steps {{ type mark : mark; elements = {{ {steps} }}; }}
        chain tick {{ {TICK}; }}
        chain start-prerouting {{ type filter hook prerouting {start}; }}
        chain start-output {{ type filter hook output {start}; }}\n"
    )
}

impl Replay<'_> {
    /// What becomes of the probe under each schedule. Call it once for each probe.
    pub fn outcomes(&self, probe: Probe) -> impl Iterator<Item = Outcome> {
        (FIRST_PORT..FIRST_PORT + self.schedules).map(move |port| self.open(probe, port))
    }

    /// What the judge says of them, unless they are right. A first packet that was dropped in the
    /// change is sent again after it.
    pub fn objections(&self, probe: Probe) -> BTreeSet<Verdict> {
        let states = &self.recording.states;
        let judge = |states, outcome| probe.judge(states, outcome);
        let mut verdicts: Vec<_> = self
            .outcomes(probe)
            .map(|outcome| judge(states, outcome))
            .collect();
        if verdicts.contains(&Verdict::Retry) {
            self.set_tick("ct mark set 0");
            let dropped = (FIRST_PORT..)
                .zip(&mut verdicts)
                .filter(|(_, verdict)| **verdict == Verdict::Retry);
            for (port, verdict) in dropped {
                *verdict = judge(&states[states.len() - 1..], self.open(probe, port));
            }
            self.set_tick(TICK);
        }
        verdicts
            .into_iter()
            .filter(|&verdict| verdict != Verdict::Right)
            .collect()
    }

    fn open(&self, probe: Probe, port: u16) -> Outcome {
        self.network
            .open(probe.transport(), (probe.client, port), probe.destination())
    }

    fn set_tick(&self, rule: &str) {
        let chain = format!("{} replay tick", self.recording.family);
        testkit::nft(&format!("flush chain {chain}\nadd rule {chain} {rule}"));
    }
}
