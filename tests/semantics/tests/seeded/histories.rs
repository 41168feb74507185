use nftwire::Connection;
use semantics::histories;

use crate::{each_seed, these_seeds};

#[test]
fn histories_in_memory_end_as_one_compile() {
    each_seed(60, 1024, histories::fuzz);
    // Rare: a change of hairpins alone, and a port with over 128 vacant seats.
    these_seeds([78, 81], 1024, histories::fuzz);
}

#[test]
fn histories_on_the_real_kernel_end_as_one_compile() {
    each_seed(8, 1024, |bytes| {
        testkit::isolate();
        histories::run(Connection::open().unwrap(), None, bytes);
    });
}
