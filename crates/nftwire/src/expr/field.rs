//! Every named field that a rule can read, in one table.

use std::fmt;

use crate::value::DataType as T;

/// The header from which raw payload is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Base {
    /// The link layer, such as Ethernet.
    Link = 0,
    /// The network layer, such as IP.
    Network = 1,
    /// The transport layer, such as TCP.
    Transport = 2,
    /// What follows the transport header.
    Inner = 3,
}

impl Base {
    pub(crate) fn from_number(number: u32) -> Option<Self> {
        [Self::Link, Self::Network, Self::Transport, Self::Inner]
            .get(number as usize)
            .copied()
    }
}

/// A protocol header, numbered as in the `typeof` user data of `nft`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Header {
    Ah = 1,
    Esp = 2,
    Icmp = 4,
    Igmp = 5,
    Udp = 6,
    UdpLite = 7,
    Tcp = 8,
    Dccp = 9,
    Sctp = 10,
    /// The ports of any transport protocol.
    Th = 11,
    Ip = 12,
    Ip6 = 13,
    Icmpv6 = 14,
    Arp = 15,
    Vlan = 16,
    Ether = 17,
}

impl Header {
    const TRANSPORTS: [(Self, u8); 10] = [
        (Self::Tcp, 6),
        (Self::Udp, 17),
        (Self::Sctp, 132),
        (Self::Icmp, 1),
        (Self::Icmpv6, 58),
        (Self::Igmp, 2),
        (Self::Dccp, 33),
        (Self::Esp, 50),
        (Self::Ah, 51),
        (Self::UdpLite, 136),
    ];

    pub fn base(self) -> Base {
        match self {
            Self::Ether | Self::Vlan => Base::Link,
            Self::Ip | Self::Ip6 | Self::Arp => Base::Network,
            _ => Base::Transport,
        }
    }

    pub fn protocol(self) -> Option<u8> {
        Self::TRANSPORTS
            .iter()
            .find(|row| row.0 == self)
            .map(|row| row.1)
    }

    pub fn of_protocol(protocol: u8) -> Option<Self> {
        Self::TRANSPORTS
            .iter()
            .find(|row| row.1 == protocol)
            .map(|row| row.0)
    }
}

/// Where the kernel finds a field. Keys are the kernel's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// A header, the offset in bits, and the field's number in `typeof` user data.
    Payload(Header, u16, u8),
    Meta(u32),
    /// A key, and a direction: 0 is the original one.
    Ct(u32, Option<u8>),
    Route(u32),
    Socket(u32),
    /// Flags of the operating system fingerprint, and how it checks the TTL.
    Osf(u32, u8),
    /// A key and a direction.
    Ipsec(u32, u8),
    /// The kind of option list, the option, and as for payload an offset and a number. Without
    /// those it is the option's presence.
    Option(u32, u8, Option<(u16, u8)>),
}

#[derive(Debug)]
struct Row(&'static str, Source, T);

/// A named property of a packet or of its connection, such as `ip saddr` or `ct state`.
#[derive(Clone, Copy)]
pub struct Field(&'static Row);

impl Field {
    pub(crate) const L4PROTO: Self = Self::named("meta l4proto");
    pub(crate) const NFPROTO: Self = Self::named("meta nfproto");
    pub(crate) const PROTOCOL: Self = Self::named("meta protocol");

    /// Finds a field by its name. It panics on an unknown name, so call it only in constants, where
    /// that fails the build.
    pub(crate) const fn named(name: &str) -> Self {
        let mut index = 0;
        while !ROWS[index].0.eq_ignore_ascii_case(name) {
            index += 1;
        }
        Self(&ROWS[index])
    }

    pub(crate) fn find(mut wanted: impl FnMut(Self) -> bool) -> Option<Self> {
        ROWS.iter().map(Self).find(|&field| wanted(field))
    }

    pub(crate) fn from_source(source: Source) -> Option<Self> {
        Self::find(|field| field.source() == source)
    }

    /// Its name in `nft`.
    pub fn name(self) -> &'static str {
        self.0.0
    }

    /// The type of its values.
    pub fn data_type(self) -> T {
        self.0.2
    }

    pub(crate) fn source(self) -> Source {
        self.0.1
    }

    pub(crate) fn header(self) -> Option<Header> {
        self.place().map(|place| place.header)
    }

    pub(crate) fn place(self) -> Option<Place> {
        let Source::Payload(header, offset, _) = self.source() else {
            return None;
        };
        let extent = self.extent_from(offset);
        Some(Place { header, extent })
    }

    /// Where it lies in its header or its option.
    pub(crate) fn extent(self) -> Option<Extent> {
        match self.source() {
            Source::Payload(_, offset, _) | Source::Option(_, _, Some((offset, _))) => {
                Some(self.extent_from(offset))
            }
            _ => None,
        }
    }

    fn extent_from(self, offset: u16) -> Extent {
        let (offset, bits) = (u32::from(offset), u32::from(self.data_type().bits));
        let len = (offset % 8 + bits).div_ceil(8);
        Extent {
            offset: offset / 8,
            len,
            bits,
            shift: len * 8 - offset % 8 - bits,
        }
    }
}

/// Where a field of a protocol header is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub header: Header,
    extent: Extent,
}

impl std::ops::Deref for Place {
    type Target = Extent;

    fn deref(&self) -> &Extent {
        &self.extent
    }
}

/// The whole bytes that hold a field, and where it lies in them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub offset: u32,
    pub len: u32,
    pub bits: u32,
    /// How many bits follow the field in its last byte.
    pub shift: u32,
}

impl Extent {
    pub fn is_whole(self) -> bool {
        self.bits == self.len * 8
    }

    pub fn mask(self) -> u128 {
        u128::MAX >> (128 - self.bits) << self.shift
    }
}

impl PartialEq for Field {
    fn eq(&self, other: &Self) -> bool {
        self.source() == other.source()
    }
}

impl Eq for Field {}

impl fmt::Debug for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

use Header::*;
use Source::{Ct, Ipsec, Meta, Osf, Payload, Route, Socket};

const ORIGINAL: Option<u8> = Some(0);
const REPLY: Option<u8> = Some(1);

const fn option(list: u32, kind: u8, offset: u16, number: u8) -> Source {
    Source::Option(list, kind, Some((offset, number)))
}

const fn present(list: u32, kind: u8) -> Source {
    Source::Option(list, kind, None)
}

// Searches are linear, so the common fields come first.
#[rustfmt::skip]
static ROWS: &[Row] = &[
    Row("meta l4proto", Meta(16), T::PROTO), Row("meta nfproto", Meta(15), T::NFPROTO),
    Row("meta mark", Meta(3), T::MARK), Row("ct state", Ct(0, None), T::CT_STATE),
    Row("ip saddr", Payload(Ip, 96, 11), T::IPV4), Row("ip daddr", Payload(Ip, 128, 12), T::IPV4),
    Row("ip6 saddr", Payload(Ip6, 64, 8), T::IPV6), Row("ip6 daddr", Payload(Ip6, 192, 9), T::IPV6),
    Row("tcp sport", Payload(Tcp, 0, 1), T::PORT), Row("tcp dport", Payload(Tcp, 16, 2), T::PORT),
    Row("udp sport", Payload(Udp, 0, 1), T::PORT), Row("udp dport", Payload(Udp, 16, 2), T::PORT),
    Row("th sport", Payload(Th, 0, 1), T::PORT), Row("th dport", Payload(Th, 16, 2), T::PORT),
    Row("iifname", Meta(6), T::IFNAME), Row("oifname", Meta(7), T::IFNAME),
    Row("iif", Meta(4), T::IFINDEX), Row("oif", Meta(5), T::IFINDEX),

    Row("ip version", Payload(Ip, 0, 1), T::big(4)), Row("ip hdrlength", Payload(Ip, 4, 2), T::big(4)),
    Row("ip dscp", Payload(Ip, 8, 3), T::DSCP), Row("ip ecn", Payload(Ip, 14, 4), T::ECN),
    Row("ip length", Payload(Ip, 16, 5), T::big(16)), Row("ip id", Payload(Ip, 32, 6), T::big(16)),
    Row("ip frag-off", Payload(Ip, 48, 7), T::big(16)), Row("ip ttl", Payload(Ip, 64, 8), T::big(8)),
    Row("ip protocol", Payload(Ip, 72, 9), T::PROTO), Row("ip checksum", Payload(Ip, 80, 10), T::big(16)),
    Row("ip6 version", Payload(Ip6, 0, 1), T::big(4)), Row("ip6 dscp", Payload(Ip6, 4, 2), T::DSCP),
    Row("ip6 ecn", Payload(Ip6, 10, 3), T::ECN), Row("ip6 flowlabel", Payload(Ip6, 12, 4), T::big(20)),
    Row("ip6 length", Payload(Ip6, 32, 5), T::big(16)), Row("ip6 nexthdr", Payload(Ip6, 48, 6), T::PROTO),
    Row("ip6 hoplimit", Payload(Ip6, 56, 7), T::big(8)),
    Row("tcp sequence", Payload(Tcp, 32, 3), T::big(32)), Row("tcp ackseq", Payload(Tcp, 64, 4), T::big(32)),
    Row("tcp doff", Payload(Tcp, 96, 5), T::big(4)), Row("tcp flags", Payload(Tcp, 104, 7), T::TCP_FLAG),
    Row("tcp window", Payload(Tcp, 112, 8), T::big(16)), Row("tcp checksum", Payload(Tcp, 128, 9), T::big(16)),
    Row("tcp urgptr", Payload(Tcp, 144, 10), T::big(16)),
    Row("udp length", Payload(Udp, 32, 3), T::big(16)), Row("udp checksum", Payload(Udp, 48, 4), T::big(16)),
    Row("udplite sport", Payload(UdpLite, 0, 1), T::PORT), Row("udplite dport", Payload(UdpLite, 16, 2), T::PORT),
    Row("sctp sport", Payload(Sctp, 0, 1), T::PORT), Row("sctp dport", Payload(Sctp, 16, 2), T::PORT),
    Row("sctp vtag", Payload(Sctp, 32, 3), T::big(32)), Row("sctp checksum", Payload(Sctp, 64, 4), T::big(32)),
    Row("dccp sport", Payload(Dccp, 0, 1), T::PORT), Row("dccp dport", Payload(Dccp, 16, 2), T::PORT),
    Row("dccp type", Payload(Dccp, 67, 3), T::DCCP_TYPE),
    Row("icmp type", Payload(Icmp, 0, 1), T::ICMP_TYPE), Row("icmp code", Payload(Icmp, 8, 2), T::ICMP_CODE),
    Row("icmp checksum", Payload(Icmp, 16, 3), T::big(16)), Row("icmp id", Payload(Icmp, 32, 4), T::big(16)),
    Row("icmp sequence", Payload(Icmp, 48, 5), T::big(16)), Row("icmp mtu", Payload(Icmp, 48, 7), T::big(16)),
    Row("icmpv6 type", Payload(Icmpv6, 0, 1), T::ICMPV6_TYPE), Row("icmpv6 code", Payload(Icmpv6, 8, 2), T::ICMPV6_CODE),
    Row("icmpv6 checksum", Payload(Icmpv6, 16, 3), T::big(16)), Row("icmpv6 id", Payload(Icmpv6, 32, 6), T::big(16)),
    Row("icmpv6 sequence", Payload(Icmpv6, 48, 7), T::big(16)), Row("icmpv6 mtu", Payload(Icmpv6, 32, 5), T::big(32)),
    Row("igmp type", Payload(Igmp, 0, 1), T::IGMP_TYPE),
    Row("igmp mrt", Payload(Igmp, 8, 3), T::big(8)), Row("udplite checksum", Payload(UdpLite, 48, 4), T::big(16)),
    Row("ah nexthdr", Payload(Ah, 0, 1), T::PROTO), Row("ah hdrlength", Payload(Ah, 8, 2), T::big(8)),
    Row("ah spi", Payload(Ah, 32, 4), T::big(32)), Row("ah sequence", Payload(Ah, 64, 5), T::big(32)),
    Row("esp spi", Payload(Esp, 0, 1), T::big(32)), Row("esp sequence", Payload(Esp, 32, 2), T::big(32)),
    Row("ether daddr", Payload(Ether, 0, 1), T::ETHER), Row("ether saddr", Payload(Ether, 48, 2), T::ETHER),
    Row("ether type", Payload(Ether, 96, 3), T::ETHER_TYPE),
    Row("vlan pcp", Payload(Vlan, 112, 1), T::big(3)), Row("vlan dei", Payload(Vlan, 115, 2), T::big(1)),
    Row("vlan id", Payload(Vlan, 116, 4), T::big(12)), Row("vlan type", Payload(Vlan, 128, 5), T::ETHER_TYPE),
    Row("arp htype", Payload(Arp, 0, 1), T::big(16)), Row("arp ptype", Payload(Arp, 16, 2), T::ETHER_TYPE),
    Row("arp hlen", Payload(Arp, 32, 3), T::big(8)), Row("arp plen", Payload(Arp, 40, 4), T::big(8)),
    Row("arp operation", Payload(Arp, 48, 5), T::ARP_OP),
    Row("arp saddr ether", Payload(Arp, 64, 6), T::ETHER), Row("arp saddr ip", Payload(Arp, 112, 7), T::IPV4),
    Row("arp daddr ether", Payload(Arp, 144, 8), T::ETHER), Row("arp daddr ip", Payload(Arp, 192, 9), T::IPV4),

    Row("meta length", Meta(0), T::INTEGER), Row("meta protocol", Meta(1), T::ETHER_TYPE),
    Row("meta priority", Meta(2), T::CLASS), Row("meta iiftype", Meta(8), T::IFTYPE),
    Row("meta oiftype", Meta(9), T::IFTYPE), Row("meta skuid", Meta(10), T::UID), Row("meta skgid", Meta(11), T::GID),
    Row("meta nftrace", Meta(12), T::big(8)), Row("meta rtclassid", Meta(13), T::REALM),
    Row("meta secmark", Meta(14), T::INTEGER), Row("meta ibrname", Meta(17), T::IFNAME),
    Row("meta obrname", Meta(18), T::IFNAME), Row("meta pkttype", Meta(19), T::PACKET_TYPE),
    Row("meta cpu", Meta(20), T::INTEGER), Row("iifgroup", Meta(21), T::DEVGROUP), Row("oifgroup", Meta(22), T::DEVGROUP),
    Row("meta cgroup", Meta(23), T::INTEGER), Row("meta random", Meta(24), T::big(32)),
    Row("meta ipsec", Meta(25), T::BOOLEAN), Row("meta iifkind", Meta(26), T::IFNAME),
    Row("meta oifkind", Meta(27), T::IFNAME), Row("meta time", Meta(30), T::DATE), Row("meta day", Meta(31), T::DAY),
    Row("meta hour", Meta(32), T::HOUR), Row("meta sdif", Meta(33), T::IFINDEX), Row("meta sdifname", Meta(34), T::IFNAME),

    Row("ct direction", Ct(1, None), T::CT_DIR), Row("ct status", Ct(2, None), T::CT_STATUS),
    Row("ct mark", Ct(3, None), T::MARK), Row("ct secmark", Ct(4, None), T::INTEGER),
    Row("ct expiration", Ct(5, None), T::TIME), Row("ct helper", Ct(6, None), T::STRING),
    Row("ct l3proto", Ct(7, None), T::NFPROTO), Row("ct protocol", Ct(10, None), T::PROTO),
    Row("ct label", Ct(13, None), T::CT_LABEL), Row("ct event", Ct(18, None), T::CT_EVENT),
    Row("ct id", Ct(23, None), T::big(32)),
    Row("ct original proto-src", Ct(11, ORIGINAL), T::PORT), Row("ct reply proto-src", Ct(11, REPLY), T::PORT),
    Row("ct original proto-dst", Ct(12, ORIGINAL), T::PORT), Row("ct reply proto-dst", Ct(12, REPLY), T::PORT),
    Row("ct original ip saddr", Ct(19, ORIGINAL), T::IPV4), Row("ct reply ip saddr", Ct(19, REPLY), T::IPV4),
    Row("ct original ip daddr", Ct(20, ORIGINAL), T::IPV4), Row("ct reply ip daddr", Ct(20, REPLY), T::IPV4),
    Row("ct original ip6 saddr", Ct(21, ORIGINAL), T::IPV6), Row("ct reply ip6 saddr", Ct(21, REPLY), T::IPV6),
    Row("ct original ip6 daddr", Ct(22, ORIGINAL), T::IPV6), Row("ct reply ip6 daddr", Ct(22, REPLY), T::IPV6),
    Row("ct packets", Ct(14, None), T::native(64)), Row("ct original packets", Ct(14, ORIGINAL), T::native(64)),
    Row("ct reply packets", Ct(14, REPLY), T::native(64)),
    Row("ct bytes", Ct(15, None), T::native(64)), Row("ct original bytes", Ct(15, ORIGINAL), T::native(64)),
    Row("ct reply bytes", Ct(15, REPLY), T::native(64)),
    Row("ct avgpkt", Ct(16, None), T::native(64)), Row("ct original avgpkt", Ct(16, ORIGINAL), T::native(64)),
    Row("ct reply avgpkt", Ct(16, REPLY), T::native(64)),
    Row("ct zone", Ct(17, None), T::native(16)), Row("ct original zone", Ct(17, ORIGINAL), T::native(16)),
    Row("ct reply zone", Ct(17, REPLY), T::native(16)),

    Row("rt classid", Route(0), T::REALM), Row("rt ip nexthop", Route(1), T::IPV4), Row("rt ip6 nexthop", Route(2), T::IPV6),
    Row("rt mtu", Route(3), T::native(16)), Row("rt ipsec", Route(4), T::BOOLEAN),
    Row("socket transparent", Socket(0), T::big(8)), Row("socket mark", Socket(1), T::MARK),
    Row("socket wildcard", Socket(2), T::big(8)),
    Row("osf name", Osf(0, 0), T::STRING), Row("osf version", Osf(1, 0), T::STRING),
    Row("osf ttl loose name", Osf(0, 1), T::STRING), Row("osf ttl loose version", Osf(1, 1), T::STRING),
    Row("osf ttl skip name", Osf(0, 2), T::STRING), Row("osf ttl skip version", Osf(1, 2), T::STRING),
    Row("ipsec in ip daddr", Ipsec(1, 0), T::IPV4), Row("ipsec out ip daddr", Ipsec(1, 1), T::IPV4),
    Row("ipsec in ip6 daddr", Ipsec(2, 0), T::IPV6), Row("ipsec out ip6 daddr", Ipsec(2, 1), T::IPV6),
    Row("ipsec in ip saddr", Ipsec(3, 0), T::IPV4), Row("ipsec out ip saddr", Ipsec(3, 1), T::IPV4),
    Row("ipsec in ip6 saddr", Ipsec(4, 0), T::IPV6), Row("ipsec out ip6 saddr", Ipsec(4, 1), T::IPV6),
    Row("ipsec in reqid", Ipsec(5, 0), T::INTEGER), Row("ipsec out reqid", Ipsec(5, 1), T::INTEGER),
    Row("ipsec in spi", Ipsec(6, 0), T::big(32)), Row("ipsec out spi", Ipsec(6, 1), T::big(32)),

    Row("exthdr hbh", present(0, 0), T::BOOLEAN), Row("exthdr rt", present(0, 43), T::BOOLEAN),
    Row("exthdr frag", present(0, 44), T::BOOLEAN), Row("exthdr dst", present(0, 60), T::BOOLEAN),
    Row("exthdr mh", present(0, 135), T::BOOLEAN),
    Row("hbh nexthdr", option(0, 0, 0, 1), T::PROTO), Row("hbh hdrlength", option(0, 0, 8, 2), T::big(8)),
    Row("rt nexthdr", option(0, 43, 0, 1), T::PROTO), Row("rt hdrlength", option(0, 43, 8, 2), T::big(8)),
    Row("rt type", option(0, 43, 16, 3), T::big(8)), Row("rt seg-left", option(0, 43, 24, 4), T::big(8)),
    Row("frag nexthdr", option(0, 44, 0, 1), T::PROTO), Row("frag reserved", option(0, 44, 8, 2), T::big(8)),
    Row("frag frag-off", option(0, 44, 16, 3), T::big(13)), Row("frag more-fragments", option(0, 44, 31, 5), T::big(1)),
    Row("frag id", option(0, 44, 32, 6), T::big(32)),
    Row("dst nexthdr", option(0, 60, 0, 1), T::PROTO), Row("dst hdrlength", option(0, 60, 8, 2), T::big(8)),
    Row("mh nexthdr", option(0, 135, 0, 1), T::PROTO), Row("mh hdrlength", option(0, 135, 8, 2), T::big(8)),
    Row("mh type", option(0, 135, 16, 3), T::MH_TYPE), Row("mh checksum", option(0, 135, 32, 5), T::big(16)),

    Row("tcp option eol", present(1, 0), T::BOOLEAN), Row("tcp option nop", present(1, 1), T::BOOLEAN),
    Row("tcp option maxseg", present(1, 2), T::BOOLEAN), Row("tcp option maxseg length", option(1, 2, 8, 1), T::big(8)),
    Row("tcp option maxseg size", option(1, 2, 16, 2), T::big(16)),
    Row("tcp option window", present(1, 3), T::BOOLEAN), Row("tcp option window count", option(1, 3, 16, 2), T::big(8)),
    Row("tcp option sack-perm", present(1, 4), T::BOOLEAN), Row("tcp option sack", present(1, 5), T::BOOLEAN),
    Row("tcp option sack left", option(1, 5, 16, 2), T::big(32)), Row("tcp option sack right", option(1, 5, 48, 3), T::big(32)),
    Row("tcp option timestamp", present(1, 8), T::BOOLEAN), Row("tcp option timestamp tsval", option(1, 8, 16, 2), T::big(32)),
    Row("tcp option timestamp tsecr", option(1, 8, 48, 3), T::big(32)), Row("tcp option md5sig", present(1, 19), T::BOOLEAN),
    Row("tcp option mptcp", present(1, 30), T::BOOLEAN), Row("tcp option fastopen", present(1, 34), T::BOOLEAN),

    Row("ip option rr", present(2, 7), T::BOOLEAN), Row("ip option lsrr", present(2, 131), T::BOOLEAN),
    Row("ip option ssrr", present(2, 137), T::BOOLEAN), Row("ip option ra", present(2, 148), T::BOOLEAN),
    Row("ip option ra value", option(2, 148, 16, 3), T::big(16)),

    Row("sctp chunk data", present(3, 0), T::BOOLEAN), Row("sctp chunk init", present(3, 1), T::BOOLEAN),
    Row("sctp chunk init-ack", present(3, 2), T::BOOLEAN), Row("sctp chunk sack", present(3, 3), T::BOOLEAN),
    Row("sctp chunk heartbeat", present(3, 4), T::BOOLEAN), Row("sctp chunk heartbeat-ack", present(3, 5), T::BOOLEAN),
    Row("sctp chunk abort", present(3, 6), T::BOOLEAN), Row("sctp chunk shutdown", present(3, 7), T::BOOLEAN),
    Row("sctp chunk shutdown-ack", present(3, 8), T::BOOLEAN), Row("sctp chunk error", present(3, 9), T::BOOLEAN),
    Row("sctp chunk cookie-echo", present(3, 10), T::BOOLEAN), Row("sctp chunk cookie-ack", present(3, 11), T::BOOLEAN),
    Row("sctp chunk data tsn", option(3, 0, 32, 3), T::big(32)), Row("sctp chunk data stream", option(3, 0, 64, 4), T::big(16)),
    Row("sctp chunk data ssn", option(3, 0, 80, 5), T::big(16)), Row("sctp chunk data ppid", option(3, 0, 96, 6), T::big(32)),
    Row("sctp chunk init num-outbound-streams", option(3, 1, 96, 5), T::big(16)),
    Row("sctp chunk init num-inbound-streams", option(3, 1, 112, 6), T::big(16)),
];
