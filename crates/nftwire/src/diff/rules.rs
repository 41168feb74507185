//! The edits that turn one list of rules into another.

use crate::model::{Rule, RuleHandle};
use crate::transaction::Position;

/// Beyond this many pairs of rules, the changed middle of a chain is written anew.
const MOST_PAIRS: usize = 1 << 20;

pub(super) struct RuleEdits<'a> {
    /// `None` if the chain must be flushed.
    pub deleted: Option<Vec<RuleHandle>>,
    pub added: Vec<(Position, &'a Rule)>,
}

impl<'a> RuleEdits<'a> {
    pub fn between(old: &[Rule], new: &'a [Rule], stale: impl Fn(&Rule) -> bool) -> Self {
        let head = old
            .iter()
            .zip(new)
            .take_while(|(old, new)| old == new)
            .count();
        if head == old.len() && !old.iter().any(&stale) {
            return Self {
                deleted: Some(Vec::new()),
                added: at_end(&new[head..]),
            };
        }
        let Some(handles) = old.iter().map(Rule::handle).collect::<Option<Vec<_>>>() else {
            return Self {
                deleted: None,
                added: at_end(new),
            };
        };
        let ends = old[head..].iter().rev().zip(new[head..].iter().rev());
        let tail = ends.take_while(|(old, new)| old == new).count();
        let (old_end, new_end) = (old.len() - tail, new.len() - tail);
        let middle = common(&old[head..old_end], &new[head..new_end]);
        let kept = (0..head)
            .map(|index| (index, index))
            .chain(
                middle
                    .into_iter()
                    .map(|(from, to)| (head + from, head + to)),
            )
            .chain((0..tail).map(|index| (old_end + index, new_end + index)))
            .filter(|&(from, _)| !stale(&old[from]));

        let (mut deleted, mut added, mut next_old, mut next_new) = (Vec::new(), Vec::new(), 0, 0);
        for (from, to) in kept {
            deleted.extend(&handles[next_old..from]);
            added.extend(
                new[next_new..to]
                    .iter()
                    .map(|rule| (Position::Before(handles[from]), rule)),
            );
            (next_old, next_new) = (from + 1, to + 1);
        }
        deleted.extend(&handles[next_old..]);
        added.extend(at_end(&new[next_new..]));
        // The kernel searches the chain for each handle, so a flush is quicker when nothing stays.
        Self {
            deleted: (next_old > 0).then_some(deleted),
            added,
        }
    }
}

fn at_end(rules: &[Rule]) -> Vec<(Position, &Rule)> {
    rules.iter().map(|rule| (Position::Last, rule)).collect()
}

/// The indices of a longest common subsequence.
fn common(old: &[Rule], new: &[Rule]) -> Vec<(usize, usize)> {
    if old.len().saturating_mul(new.len()) > MOST_PAIRS {
        return Vec::new();
    }
    let width = new.len() + 1;
    let mut longest = vec![0_u16; (old.len() + 1) * width];
    for from in (0..old.len()).rev() {
        for to in (0..new.len()).rev() {
            let here = from * width + to;
            longest[here] = match old[from] == new[to] {
                true => longest[here + width + 1] + 1,
                false => longest[here + width].max(longest[here + 1]),
            };
        }
    }
    let (mut pairs, mut from, mut to) = (Vec::new(), 0, 0);
    while from < old.len() && to < new.len() {
        if old[from] == new[to] {
            pairs.push((from, to));
            (from, to) = (from + 1, to + 1);
        } else if longest[(from + 1) * width + to] >= longest[from * width + to + 1] {
            from += 1;
        } else {
            to += 1;
        }
    }
    pairs
}
