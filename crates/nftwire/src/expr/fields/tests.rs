//! Walks the table of fields: whatever has a row can be built through its typed constant, reads
//! back as it was built, and prints as text that means the same to `nft`.

use testkit::{isolate, nft, try_nft};

use crate::expr::{Header, Source};
use crate::model::Origin;
use crate::prelude::*;
use crate::value::{DataType, Scalar, Style, Value};
use crate::{AnySet, Expr, Expression, Field, SetId, wire};

/// Only a bridge table has these, and only with CONFIG_NFT_BRIDGE_META. The kernel's test of them
/// is in `tests/kernel/modules.rs`.
const NEEDS_A_MODULE: [&str; 4] = [
    "meta ibrname",
    "meta obrname",
    "meta ibrpvid",
    "meta ibrvproto",
];
/// The kernel only sets these.
const ONLY_SET: [&str; 2] = ["meta nftrace", "ct event"];
/// nft 1.0.6 has no words for these, refuses to compare them, or crashes if it does.
const NO_TEXT: [&str; 5] = [
    "meta secmark",
    "ct secmark",
    "ah nexthdr",
    "meta iifkind",
    "meta oifkind",
];

pub(in crate::expr) struct Sample {
    field: Field,
    /// Rules that read it, one of them through `set`.
    reading: Vec<Rule>,
    set: AnySet,
    writing: Vec<Rule>,
}

/// Each value that has a name, and two that may have none.
fn values(data_type: DataType) -> Vec<Value> {
    let named = (0..=1024)
        .chain([0x800, 0x806, 0x86dd])
        .filter(|&it| data_type.symbol(it).is_some());
    let plain = match data_type.style() {
        Style::Text => [b'a', b'b'].map(|letter| u128::from(letter) << 120),
        Style::Date => [1_700_000_000_000_000_000, 1_800_000_000_000_000_000],
        _ if [DataType::BOOLEAN, DataType::big(1), DataType::big(8)].contains(&data_type) => [0, 1],
        _ if data_type == DataType::NFPROTO => [2, 10],
        _ => [1, 2],
    };
    plain
        .into_iter()
        .chain(named)
        .map(|it| Value::from_number(it, data_type.size()))
        .collect()
}

pub(in crate::expr) fn sample<T: Scalar>(typed: Expr<T>) -> Sample {
    let &Expression::Field(field) = typed.expression() else {
        panic!("{typed} is no field", typed = typed.expression());
    };
    assert!(
        T::suits(field.data_type()),
        "{field:?} has the wrong Rust type"
    );
    let values = Vec::from_iter(
        values(field.data_type())
            .iter()
            .map(|it| it.get::<T>().unwrap()),
    );
    let mut set = Set::new("s", &typed);
    set.insert(values[0]);
    let mut set = AnySet::from(set);
    let mut conditions = vec![
        typed.ne(values[0]),
        typed.eq(&values[..2]),
        typed.in_set(&SetId::new("s")),
    ];
    // `nft` can only ask whether an option is there, and not look the answer up.
    if matches!(field.source(), Source::Option(_, _, None)) {
        set = Set::new("s", meta::MARK).into();
        conditions.truncate(1);
    }
    conditions.extend(values.iter().map(|&value| typed.eq(value)));
    // nft 1.0.6 knows the type of a tracked port only after such a test.
    let start = match typed.0.is_tracked_port() {
        true => Rule::new().when(meta::L4PROTO.eq(Proto::TCP)),
        false => Rule::new(),
    };
    Sample {
        field,
        reading: conditions
            .into_iter()
            .map(|it| start.clone().when(it))
            .collect(),
        set,
        writing: values
            .iter()
            .map(|&value| Rule::new().set(typed.clone(), value))
            .collect(),
    }
}

fn table(family: Family, sample: &Sample, rules: &[Rule]) -> Table {
    let mut table = Table::new(
        family,
        sample.field.name().replace([' ', '[', ']'], "_") + "_",
    );
    table.add_any_set(sample.set.clone());
    let chain = table.add_chain(Chain::new("c"));
    table[&chain].extend(rules.iter().cloned());
    table
}

#[test]
fn each_row_is_a_field_of_its_own() {
    assert_eq!(super::samples().count(), Field::all().count());
    for sample in super::samples() {
        assert_eq!(
            Field::all().filter(|&it| it == sample.field).count(),
            1,
            "{:?}",
            sample.field
        );
        for family in [Family::Inet, Family::Bridge, Family::Netdev] {
            let origin = Origin::of(&table(family, &sample, &[]));
            for rule in &sample.reading {
                let back = wire::through_the_wire(rule, &origin).map(|it| it.0);
                assert_eq!(back.as_deref(), Some(rule.statements()), "{family}: {rule}");
            }
        }
    }
}

/// The tables for all fields in a family, with the writes that the kernel allows.
fn tables(kernel: &mut Connection, family: Family, wanted: impl Fn(Field) -> bool) -> Vec<Table> {
    let samples = super::samples()
        .filter(|it| wanted(it.field) && !NEEDS_A_MODULE.contains(&it.field.name()));
    let each = |sample: Sample| {
        let mut probe = Transaction::new();
        probe.add_table(&table(family, &sample, &sample.writing[..1]));
        let writes = match sample.field.header() {
            // `nft` mends no checksum for these, so its text means something else.
            Some(header) => !matches!(header, Header::Th | Header::UdpLite),
            None => kernel.check(&probe).is_ok(),
        };
        let reading = sample
            .reading
            .iter()
            .filter(|_| !ONLY_SET.contains(&sample.field.name()));
        let rules = Vec::from_iter(
            reading
                .chain(sample.writing.iter().filter(|_| writes))
                .cloned(),
        );
        table(family, &sample, &rules)
    };
    samples.map(each).collect()
}

/// The rules that differ between the kernel's tables and these.
fn differences(kernel: &mut Connection, tables: &[Table]) -> Vec<String> {
    let mut differences = Vec::new();
    for built in tables {
        let Some(read) = kernel.table(built.family(), built.name()).unwrap() else {
            differences.push(format!("{} is missing", built.id()));
            continue;
        };
        let [ours, theirs] = [built, &read].map(|it| it.chain("c").unwrap().rules());
        assert_eq!(ours.len(), theirs.len());
        let differing = ours
            .iter()
            .zip(theirs)
            .filter(|(a, b)| a.statements() != b.statements());
        differences.extend(differing.map(|(a, b)| format!("{}: `{a}` became `{b}`", built.id())));
        if read.set("s") != built.set("s") {
            differences.push(format!("{built} became {read}"));
        }
    }
    differences
}

fn walk(family: Family, wanted: impl Fn(Field) -> bool) {
    isolate();
    let mut kernel = Connection::open().unwrap();
    let (mut tables, mut transaction) = (tables(&mut kernel, family, wanted), Transaction::new());
    tables.iter().for_each(|table| transaction.add_table(table));
    kernel
        .commit(&transaction)
        .unwrap_or_else(|error| panic!("{error}"));
    let found = differences(&mut kernel, &tables);
    assert!(found.is_empty(), "over netlink: {found:#?}");

    nft("flush ruleset");
    tables.retain(|table| !NO_TEXT.iter().any(|name| table.to_string().contains(name)));
    let text: String = tables.iter().map(Table::to_string).collect();
    if try_nft(&text).is_err() {
        let errors: String = tables
            .iter()
            .filter_map(|it| Some(format!("{}: {}", it.id(), try_nft(&it.to_string()).err()?)))
            .collect();
        panic!("{errors}");
    }
    let found = differences(&mut kernel, &tables);
    assert!(found.is_empty(), "as text: {found:#?}");
}

#[test]
fn each_field_means_the_same_to_the_kernel_and_to_nft() {
    walk(Family::Inet, |field| field.header() != Some(Header::Arp));
}

#[test]
fn so_does_each_field_of_a_packet_in_the_families_below_ip() {
    for family in [Family::Bridge, Family::Netdev] {
        walk(family, |field| !matches!(field.source(), Source::Call(_)));
    }
}
