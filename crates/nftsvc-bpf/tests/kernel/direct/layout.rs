//! Pinned maps outlive a release, and nodes of two releases must pick alike. Never edit the record.

use std::fmt::Write;
use std::fs;

use aya::maps::{Array, Map, MapData};
use testkit::cgroup;

use super::frames::{SYN, TCP};
use super::rig::*;

/// The bits of a flow's record that hold the time.
const CLOCK: u64 = ((1 << 20) - 1) << 13;

#[test]
fn the_maps_of_version_1_keep_their_sizes_and_flows_their_nodes() {
    cgroup::test(|_| {
        let mut cluster = Cluster::new(3, false);
        cluster.tell(1, &Web::with(&[1, 2, 3]));
        let mut tables = fs::read_dir("/sys/fs/bpf/nftsvc").unwrap();
        let folder = tables
            .next()
            .unwrap()
            .unwrap()
            .path()
            .join("xdp/v1-16-4096");
        let map = |name| MapData::from_pin(folder.join(name)).unwrap();

        let mut found = String::new();
        for name in
            "NUMBERS FRONTENDS BUCKETS SOURCES TRAFFIC FLOWS FRAGMENTS HOPS REASONS".split(' ')
        {
            let info = map(name).info().unwrap();
            let (kind, key, value) = (info.map_type().unwrap(), info.key_size(), info.value_size());
            writeln!(found, "{name} {kind:?} {key} {value}").unwrap();
        }
        let program = cluster.program(1);
        let nodes = (0..32).map(|it| program.node_of(&flow(it * 257, TCP, SYN)));
        writeln!(found, "{:?}", Vec::from_iter(nodes)).unwrap();
        // The number that a node gets depends on the order in which the loader meets them.
        let places = Array::<_, [u64; 16]>::try_from(Map::Array(map("FLOWS"))).unwrap();
        for (place, records) in places.iter().map(Result::unwrap).enumerate() {
            for (way, record) in records.into_iter().enumerate().filter(|it| it.1 != 0) {
                writeln!(found, "{place} {way} {:x}", (record & !CLOCK) >> 10).unwrap();
            }
        }
        assert!(found == include_str!("layout-1.txt"), "found:\n{found}");
    });
}
