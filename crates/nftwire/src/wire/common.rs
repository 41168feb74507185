//! What all kinds of message have in common: the header, names and hooks.

use crate::model::{Family, Hook, Name};
use crate::netlink::{Attributes, Writer};

/// Why something cannot be encoded.
pub(super) type Encoded<T = ()> = Result<T, String>;

/// The length of the header between netlink's and the attributes.
pub(crate) const HEADER_LEN: usize = 4;

/// The header between netlink's and the attributes. A query without a family is about all families.
pub(crate) fn header(family: Option<Family>) -> [u8; HEADER_LEN] {
    [family.map_or(0, |family| family as u8), 0, 0, 0]
}

/// The hooks of a family. The kernel's number for a hook is its index here.
pub(super) fn hooks(family: Family) -> &'static [Hook] {
    use Hook::*;
    match family {
        Family::Netdev => &[Ingress, Egress],
        Family::Arp => &[Input, Output],
        Family::Inet => &[Prerouting, Input, Forward, Output, Postrouting, Ingress],
        _ => &[Prerouting, Input, Forward, Output, Postrouting],
    }
}

pub(super) fn put_name(out: &mut Writer, kind: u16, name: &str) -> Encoded {
    if name.is_empty() || name.len() > 255 || name.contains('\0') {
        return Err("a name must have 1 to 255 bytes, and no NUL".into());
    }
    out.str(kind, name);
    Ok(())
}

pub(crate) fn name(attributes: Attributes<'_>, kind: u16) -> Option<Name> {
    attributes
        .c_str(kind)
        .map(|bytes| String::from_utf8_lossy(bytes).into())
}

/// The flag of an anonymous chain, which belongs to the one rule that leads to it.
pub(super) const BOUND_CHAIN: u32 = 4;

/// How a rule refers to an anonymous set of the same batch.
pub(super) const ANONYMOUS_SET: &str = "__set%d";
