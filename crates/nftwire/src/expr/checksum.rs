//! Which checksums the kernel must mend when a rule writes to a header.

use super::{Base, Header};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Checksum {
    /// The kernel's number for the kind of the header's own checksum, and its offset there.
    pub kind: u32,
    pub offset: u32,
    /// Whether the transport protocol's checksum covers the bytes.
    pub transport: bool,
}

impl Checksum {
    /// For `len` bytes at `offset` of a header, if that is known.
    pub fn covering(base: Base, header: Option<Header>, offset: u32, len: u32) -> Self {
        // The transport's checksum also covers IP's addresses, protocol and length.
        let pseudo = |addresses, others: [(u32, u32); 2]| {
            offset.saturating_add(len) > addresses || others.contains(&(offset, len))
        };
        let (kind, offset, transport) = match header {
            Some(Header::Ip) => (1, 10, pseudo(12, [(9, 1), (2, 2)])),
            Some(Header::Ip6) => (0, 0, pseudo(8, [(6, 1), (4, 2)])),
            Some(Header::Tcp) => (1, 16, false),
            Some(Header::Icmp | Header::Icmpv6 | Header::Igmp) => (1, 2, false),
            Some(Header::Sctp) => (2, 8, false),
            Some(Header::Ah | Header::Esp | Header::Dccp) => (0, 0, false),
            _ => (0, 0, matches!(base, Base::Transport | Base::Inner)),
        };
        Self {
            kind,
            offset,
            transport,
        }
    }

    pub fn is_none(self) -> bool {
        self == Self::default()
    }
}
