//! The fuzz targets on fixed seeds, and with the real kernel in place of our models of it.

mod editor;
mod histories;
mod interpreter;
mod netlink;
mod packets;
mod readers;
mod regressions;
mod wires;

/// Runs `case` on so many strings of random bytes. The variable `ROUNDS` multiplies the count,
/// `FIRST` is the seed to start from, and `FAILURES` says after how many to stop.
fn each_seed(count: u64, length: usize, case: impl FnMut(&[u8])) {
    let rounds = std::env::var("ROUNDS").map_or(1, |text| text.parse().expect("a number"));
    let first = std::env::var("FIRST").map_or(0, |text| text.parse().expect("a number"));
    these_seeds(first..first + count * rounds, length, case);
}

fn these_seeds(seeds: impl IntoIterator<Item = u64>, length: usize, mut case: impl FnMut(&[u8])) {
    let mut bytes = vec![0; length];
    let seeds = seeds.into_iter().filter(|&seed| {
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| case(&bytes)));
        result
            .inspect_err(|_| eprintln!("seed {seed} fails"))
            .is_err()
    });
    let most = std::env::var("FAILURES").map_or(1, |text| text.parse().expect("a number"));
    assert_eq!(Vec::from_iter(seeds.take(most)), [0; 0], "these seeds fail");
}
