//! Turns weights into whole numbers of slots or buckets.

use super::pool::Weights;
use crate::model::AddrPort;
use crate::model::identity::hash;

/// Rounding to this many slots or more is off by under 1%.
const FINE_ENOUGH: u64 = 64;
const MOST_SLOTS: u64 = 1 << 16;

/// Small numbers in about the ratio of these weights, which are not 0. `None` if they are equal.
pub(super) fn slots(weights: impl Iterator<Item = u16> + Clone) -> Option<Weights> {
    let least = u64::from(weights.clone().min()?);
    weights.clone().find(|&it| u64::from(it) != least)?;
    let exact = reduced(weights.map(u32::from).collect())?;
    let least = u64::from(*exact.iter().min()?);
    let total: u64 = exact.iter().map(|&it| u64::from(it)).sum();
    let (times, by) = match total * least.min(FINE_ENOUGH) / least {
        ..=MOST_SLOTS => (least.min(FINE_ENOUGH), least),
        _ => (MOST_SLOTS, total),
    };
    let scaled = |&weight| ((u64::from(weight) * times + by / 2) / by).max(1) as u32;
    reduced(exact.iter().map(scaled).collect())
}

/// Without their common factor. `None` if they are equal.
pub(crate) fn reduced(weights: Vec<u32>) -> Option<Weights> {
    fn gcd(a: u32, b: u32) -> u32 {
        if b == 0 { a } else { gcd(b, a % b) }
    }
    let factor = weights.iter().copied().fold(0, gcd);
    weights.iter().find(|&&it| it != factor)?;
    Some(weights.iter().map(|it| it / factor).collect())
}

/// Rendezvous hashing: each bucket goes to the endpoint that scores highest for it. That needs no
/// history, and an endpoint that comes or goes moves no bucket between two others.
///
/// Chance would miss the shares that weights ask for, so with those an endpoint that has its share
/// no longer takes part.
pub(super) fn buckets(endpoints: &[(AddrPort, u16)], count: u32) -> Box<[AddrPort]> {
    let seed = |to| hash(std::net::SocketAddr::from(to).to_string().as_bytes()) as u64;
    let quotas = quotas(endpoints, count);
    let mut rivals = Vec::from_iter(
        (endpoints.iter().zip(quotas))
            .filter(|(_, quota)| *quota > 0)
            .map(|(&(to, weight), quota)| (seed(to), u64::MAX / u64::from(weight), quota, to)),
    );
    let winner = |bucket| {
        let cost = |&index: &usize| {
            let (seed, handicap, ..) = rivals[index];
            u128::from(!score(seed, bucket)) * u128::from(handicap)
        };
        let index = (0..rivals.len()).min_by_key(cost)?;
        let (_, _, quota, to) = &mut rivals[index];
        *quota -= 1;
        let to = *to;
        if *quota == 0 {
            rivals.remove(index);
        }
        Some(to)
    };
    (0..count).filter_map(winner).collect()
}

/// The most buckets that each may have: its share rounded down, and one more for the greatest rests.
fn quotas(endpoints: &[(AddrPort, u16)], count: u32) -> Vec<u64> {
    let (count, weights) = (u64::from(count), endpoints.iter().map(|it| u64::from(it.1)));
    if weights.clone().all(|weight| weight <= 1) {
        return weights.map(|weight| weight * count).collect();
    }
    let total: u64 = weights.clone().sum();
    let mut quotas = Vec::from_iter(weights.clone().map(|it| it * count / total));
    let mut rests = Vec::from_iter(weights.map(|it| it * count % total).zip(0..));
    rests.sort_unstable_by(|a, b| b.cmp(a));
    let spare = count - quotas.iter().sum::<u64>();
    (rests.iter().take(spare as usize)).for_each(|&(_, index): &(_, usize)| quotas[index] += 1);
    quotas
}

/// The output of the SplitMix64 generator with this seed, at this position.
fn score(seed: u64, bucket: u32) -> u64 {
    let x = seed.wrapping_add(u64::from(bucket).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoints(weights: &[u16]) -> Vec<(AddrPort, u16)> {
        let ip = [10, 0, 0, 1].into();
        let all = (1..).map(|port| AddrPort { ip, port });
        all.zip(weights.iter().copied()).collect()
    }

    #[test]
    fn only_the_buckets_of_an_endpoint_that_goes_move() {
        let all = endpoints(&[1; 10]);
        let (before, after) = (buckets(&all, 1024), buckets(&all[1..], 1024));
        let moved: Vec<_> = before.iter().zip(&after).filter(|(a, b)| a != b).collect();
        assert!(moved.iter().all(|(from, _)| **from == all[0].0));
        assert!((70..135).contains(&moved.len()), "{}", moved.len());
    }

    #[test]
    fn weights_get_their_share_to_the_bucket_and_few_others_move() {
        let all = endpoints(&[3, 1, 7, 2, 2, 5, 1, 9, 4, 6]);
        let (before, after) = (buckets(&all, 4096), buckets(&all[1..], 4096));
        for &(to, weight) in &all {
            let got = before.iter().filter(|it| **it == to).count();
            assert!(got.abs_diff(4096 * usize::from(weight) / 40) <= 1, "{got}");
        }
        let is_needless = |(a, b): &(&AddrPort, _)| a != b && **a != all[0].0;
        let needless = before.iter().zip(&after).filter(is_needless).count();
        assert!(needless < 4096 / 30, "{needless}");
    }

    #[test]
    fn slots_are_few_and_within_two_percent_of_the_share() {
        assert_eq!(slots([5, 5].into_iter()), None);
        assert_eq!(slots([300, 100].into_iter()).as_deref(), Some(&[3, 1][..]));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let weights = Vec::from_iter((0..random.usize(2..9)).map(|_| random.u16(999..)));
            let Some(slots) = slots(weights.iter().copied()) else {
                continue;
            };
            let asked: f64 = weights.iter().map(|&it| f64::from(it)).sum();
            let given = f64::from(slots.iter().sum::<u32>());
            for (&weight, &slots) in weights.iter().zip(&*slots) {
                let ratio = (f64::from(slots) / given) / (f64::from(weight) / asked);
                assert!((0.98..1.02).contains(&ratio), "{weights:?}");
            }
        }
        let extreme = slots([1].into_iter().chain([65_535; 99]));
        assert!(extreme.is_some_and(|it| it[0] == 1 && it.iter().sum::<u32>() < 66_000));
    }
}
