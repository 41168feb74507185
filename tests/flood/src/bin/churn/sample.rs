//! What the process and the kernel hold, and whether it grew.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use nftsvc::nftwire::{Chain, Connection, Rule, Table};

/// Each figure, and by how much it may grow. The allocator's spare pages vary, and so does the
/// spare capacity of collections.
const FIGURES: [(&str, usize); 7] = [
    ("resident KiB", 4096),
    ("heap KiB", 512),
    ("descriptors", 0),
    ("chains", 0),
    ("rules", 0),
    ("sets", 0),
    ("elements", 0),
];

pub struct Sample([usize; FIGURES.len()]);

impl Sample {
    pub fn take(kernel: &mut Connection) -> Self {
        let heap = HEAP.load(Relaxed) / 1024;
        let status = std::fs::read_to_string("/proc/self/status").expect("the process's status");
        let resident = status
            .split_whitespace()
            .skip_while(|&word| word != "VmRSS:")
            .nth(1);
        let tables = kernel.ruleset().expect("the ruleset");
        let chains = || tables.iter().flat_map(Table::chains);
        let sets = || tables.iter().flat_map(Table::sets);
        // How many vacant seats there are, and over how many maps the others lie, depends on history.
        // Both have a bound, which the fuzzer's histories check.
        let rules = chains().flat_map(|chain| chain.rules().iter().map(move |it| (chain, it)));
        let is_vacant = |(chain, rule): &(&Chain, &Rule)| {
            chain.name().starts_with("affinity-") && rule.statements().len() == 1
        };
        Self([
            resident.and_then(|kib| kib.parse().ok()).expect("VmRSS"),
            heap,
            std::fs::read_dir("/proc/self/fd").expect("/proc").count(),
            chains().count(),
            rules.filter(|it| !is_vacant(it)).count(),
            sets().filter(|it| !it.name().contains("seats-")).count(),
            // The clean-up's records last an hour, and a test of their own holds them to a limit.
            (sets().filter(|set| set.name() != "former-endpoints"))
                .map(|set| set.len())
                .sum(),
        ])
    }
}

/// The processor time that this process has had, to the 10 ms that the kernel tells.
pub fn cpu_time() -> Duration {
    let stat = std::fs::read_to_string("/proc/self/stat").expect("the process's statistics");
    let (_, fields) = stat.rsplit_once(") ").expect("a name");
    let ticks = fields
        .split(' ')
        .skip(11)
        .take(4)
        .flat_map(str::parse::<u64>);
    Duration::from_millis(10 * ticks.sum::<u64>())
}

/// The highest of each figure in each third of the run.
#[derive(Default)]
pub struct Peaks([[usize; FIGURES.len()]; 3]);

impl Peaks {
    pub fn add(&mut self, third: usize, sample: &Sample) {
        for (peak, figure) in self.0[third].iter_mut().zip(sample.0) {
            *peak = figure.max(*peak);
        }
    }

    /// Prints them, and returns whether any grew.
    pub fn judge(&self) -> bool {
        println!("{:14}{:>9}{:>9}{:>9}", "peak in third", 1, 2, 3);
        let mut any = false;
        for (index, (label, slack)) in FIGURES.into_iter().enumerate() {
            let [first, second, last] = self.0.map(|peaks| peaks[index]);
            let grew = second.max(last) > first + slack;
            let verdict = if grew { "grew" } else { "flat" };
            println!("{label:14}{first:9}{second:9}{last:9}  {verdict}");
            any |= grew;
        }
        any
    }
}

/// Bytes in use, which show a leak long before resident memory does.
static HEAP: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator as it is.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}
