//! The kernel's expressions that consist of a few numbers, each described once.
//!
//! Lowering, lifting, printing and `typeof` all follow from a form. To support another such
//! expression, add its form here and a function that builds it. Attribute numbers are those of
//! `linux/netfilter/nf_tables.h`.

use crate::netlink::{Attributes, Writer};
use crate::value::DataType as T;

pub(crate) type Numbers = [u32; 5];

/// An expression of the kernel with the values of its attributes, in the order of its form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    pub kind: Kind,
    pub numbers: Numbers,
}

/// An attribute's number, its length in bytes, and the value for which it is left out.
struct Attribute(u16, usize, Option<u32>);

const fn always(number: u16, len: usize) -> Attribute {
    Attribute(number, len, None)
}

const fn unless(absent: u32, number: u16, len: usize) -> Attribute {
    Attribute(number, len, Some(absent))
}

/// The text in `nft`, and the types of the result or else of the operands. `$0` and `$1` stand for
/// the operands. `None` if `nft` has no text for these numbers.
pub(crate) type Description = Option<(String, Vec<T>)>;

pub(crate) struct Form {
    /// The kernel's name.
    pub name: &'static str,
    /// The attribute that names the register for the result. A statement has none.
    pub result: Option<u16>,
    /// The attributes that name the registers of the operands. With a result, the one operand is
    /// given in its place, to set the field.
    pub operands: &'static [u16],
    attributes: &'static [Attribute],
    /// For `typeof`: the number that `nft` gives the expression, and the order of its attributes.
    pub declared: Option<(u32, &'static [usize])>,
    /// Only asked about what the table of fields does not name.
    describe: fn(Numbers) -> Description,
}

const PLAIN: Form = Form {
    name: "",
    result: None,
    operands: &[],
    attributes: &[],
    declared: None,
    describe: |_| None,
};

macro_rules! forms {
    ($($kind:ident { $($part:ident: $value:expr,)* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Kind { $($kind),* }

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$kind),*];
        }

        #[allow(clippy::needless_update)]
        static FORMS: &[Form] = &[$(Form { $($part: $value,)* ..PLAIN }),*];
    };
}

/// Stands for an attribute that is left out, where 0 has a meaning.
pub(crate) const NONE: u32 = u32::MAX;

forms! {
    Meta {
        name: "meta", result: Some(1), operands: &[3], declared: Some((9, &[0])),
        attributes: &[always(2, 4)], // key
    }
    Ct {
        name: "ct", result: Some(1), operands: &[4], declared: Some((12, &[0, 1])),
        attributes: &[always(2, 4), unless(NONE, 3, 1)], // key, direction
    }
    Numgen {
        name: "numgen", result: Some(1), declared: Some((23, &[1, 0, 2])),
        attributes: &[always(2, 4), always(3, 4), always(4, 4)],
        describe: |[modulus, random, offset, ..]| {
            let mode = if random == 1 { "random" } else { "inc" };
            let offset = if offset == 0 { String::new() } else { format!(" offset {offset}") };
            Some((format!("numgen {mode} mod {modulus}{offset}"), vec![T::INTEGER]))
        },
    }
    Fib {
        name: "fib", result: Some(1), declared: Some((26, &[0, 1])),
        attributes: &[always(2, 4), always(3, 4)],
        describe: |[result, flags, ..]| {
            let inputs = set_bits(flags, &["saddr", "daddr", "mark", "iif", "oif"]).join(" . ");
            let result = match result { 1 => "oif", 2 => "oifname", _ => "type" };
            Some((format!("fib {inputs} {result}"), Vec::new()))
        },
    }
    Route {
        name: "rt", result: Some(1), declared: Some((25, &[0])),
        attributes: &[always(2, 4)], // key
    }
    Socket {
        name: "socket", result: Some(2), declared: Some((10, &[0])),
        attributes: &[always(1, 4), unless(NONE, 3, 4)],
        describe: |[key, level, ..]| {
            (key == 3 && level < 256).then(|| (format!("socket cgroupv2 level {level}"), vec![T::CGROUP]))
        },
    }
    Osf {
        name: "osf", result: Some(1), declared: Some((11, &[])),
        attributes: &[always(2, 1), unless(0, 3, 4)], // the check of the TTL, flags
    }
    Ipsec {
        name: "xfrm", result: Some(1), declared: Some((27, &[0, 2, 1])),
        attributes: &[always(2, 4), always(3, 1), unless(0, 4, 4)],
        describe: |[key, direction, index, ..]| {
            let first = Kind::Ipsec.with([key, direction]).field(None)?;
            let (start, rest) = first.name().split_at(first.name().match_indices(' ').nth(1)?.0);
            Some((format!("{start} spnum {index}{rest}"), vec![first.data_type()]))
        },
    }
    Option {
        name: "exthdr", result: Some(1), operands: &[7],
        attributes: &[always(2, 1), always(6, 4), always(3, 4), always(4, 4), unless(0, 5, 4)],
        describe: |[kind, list, offset, len, presence]| {
            let text = match (list, offset, len, presence) {
                (1, 0, 1, 1) => format!("tcp option {kind}"),
                (1, ..=255, 1..=16, 0) => format!("tcp option @{kind},{},{}", offset * 8, len * 8),
                (3, 0 | 1, 1, 0) | (3, 2, 2, 0) => {
                    let chunk = Kind::Option.with([kind, list, 0, 1, 1]).field(None)?.name();
                    format!("{chunk} {}", ["type", "flags", "length"][offset as usize])
                }
                _ => return None,
            };
            Some((text, vec![if presence == 1 { T::BOOLEAN } else { T::big(len as u16 * 8) }]))
        },
    }

    ResetTcpOption {
        name: "exthdr",
        attributes: &[always(2, 1), always(6, 4)],
        describe: |[kind, list, ..]| (list == 1).then(|| (format!("reset tcp option {kind}"), Vec::new())),
    }
    Synproxy {
        name: "synproxy",
        attributes: &[always(1, 2), always(2, 1), always(3, 4)],
        describe: |[mss, scale, flags, ..]| {
            let (mss, scale) = (format!(" mss {mss}"), format!(" wscale {scale}"));
            let mut options = set_bits(flags, &[&mss, &scale]);
            options.extend(set_bits(flags >> 2, &[" sack-perm", " timestamp"]).iter().rev());
            Some((format!("synproxy{}", options.concat()), Vec::new()))
        },
    }
    ComputedQueue {
        name: "queue", operands: &[4],
        attributes: &[unless(0, 3, 2)],
        describe: |[flags, ..]| Some((queue(flags, "$0"), vec![T::INTEGER])),
    }
    Queue {
        name: "queue",
        attributes: &[always(1, 2), unless(1, 2, 2), unless(0, 3, 2)],
        describe: |[first, count, flags, ..]| {
            let last = first + count.checked_sub(1)?;
            let numbers = if count == 1 { first.to_string() } else { format!("{first}-{last}") };
            (count.max(last) <= 0xffff).then(|| (queue(flags, &numbers), Vec::new()))
        },
    }
    FwdVia {
        name: "fwd", operands: &[1, 2],
        attributes: &[always(3, 4)],
        describe: |[family, ..]| {
            let (word, address) = match family { 2 => ("ip", T::IPV4), 10 => ("ip6", T::IPV6), _ => return None };
            Some((format!("fwd {word} to $1 device $0"), vec![T::IFINDEX, address]))
        },
    }
}

/// The names of the bits that are set, given from the lowest bit up.
fn set_bits<'a>(flags: u32, names: &[&'a str]) -> Vec<&'a str> {
    let set = (0..).zip(names).filter(|(bit, _)| flags >> bit & 1 != 0);
    set.map(|(_, name)| *name).collect()
}

fn queue(flags: u32, to: &str) -> String {
    match set_bits(flags, &["bypass", "fanout"]).join(",") {
        none if none.is_empty() => format!("queue to {to}"),
        flags => format!("queue flags {flags} to {to}"),
    }
}

impl Kind {
    #[inline]
    pub fn form(self) -> &'static Form {
        &FORMS[self as usize]
    }

    /// A call whose first attributes have these values, and whose others are 0.
    pub const fn with<const N: usize>(self, given: [u32; N]) -> Call {
        let mut numbers = [0; 5];
        numbers.split_at_mut(N).0.copy_from_slice(&given);
        Call {
            kind: self,
            numbers,
        }
    }

    /// The call for which no attribute is given.
    pub fn blank(self) -> Call {
        let mut call = self.with([]);
        for (attribute, value) in self.form().attributes.iter().zip(&mut call.numbers) {
            *value = attribute.2.unwrap_or(0);
        }
        call
    }
}

impl Form {
    /// Whether an expression of this name, with these attributes, has this form.
    fn fits(&self, name: &[u8], attributes: Attributes<'_>) -> bool {
        let has = |&number: &u16| attributes.get(number).is_some();
        self.name.as_bytes() == name
            && match &self.result {
                Some(result) => has(result) || self.operands.iter().any(has),
                None => self.operands.iter().all(has),
            }
    }
}

impl Call {
    /// Reads an expression by the first form that fits it. An attribute for which the form has no
    /// place may change the meaning, so it must be zero.
    pub fn read(name: &[u8], attributes: Attributes<'_>) -> Option<Self> {
        let index = FORMS.iter().position(|form| form.fits(name, attributes))?;
        let (form, mut call) = (&FORMS[index], Kind::ALL[index].blank());
        for (number, bytes) in attributes {
            let value = bytes
                .iter()
                .fold(0, |sum, &byte| sum << 8 | u32::from(byte));
            match form.attributes.iter().position(|it| it.0 == number) {
                Some(at) if form.attributes[at].1 == bytes.len() => call.numbers[at] = value,
                None if form.result == Some(number) || form.operands.contains(&number) => {}
                None if bytes.iter().all(|&byte| byte == 0) => {}
                _ => return None,
            }
        }
        Some(call)
    }

    /// Writes the attributes that are no registers.
    #[inline]
    pub fn write(&self, out: &mut Writer) {
        for (&Attribute(number, len, absent), value) in
            self.kind.form().attributes.iter().zip(self.numbers)
        {
            match len {
                _ if absent == Some(value) => {}
                4 => _ = out.u32(number, value),
                _ => _ = out.put(number, &value.to_be_bytes()[4 - len..]),
            }
        }
    }

    pub fn describe(&self) -> Description {
        (self.kind.form().describe)(self.numbers)
    }
}
