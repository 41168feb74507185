//! What the kernel knows of a packet, and of its connection, route and socket.

/// What the kernel knows about a packet besides its bytes.
pub mod meta {
    fields! {
        L4PROTO: Proto = "meta l4proto", meta(16), T::PROTO, "the transport protocol, past any extension headers.";
        MARK: u32 = "meta mark", meta(3), T::MARK, "the packet's mark. It can be set.";
        NFPROTO: IpVersion = "meta nfproto", meta(15), T::NFPROTO, "the IP version, in an inet table.";
        IIFNAME: IfName = "iifname", meta(6), T::IFNAME, "the name of the arriving interface.";
        OIFNAME: IfName = "oifname", meta(7), T::IFNAME, "the name of the leaving interface.";
        IIF: u32 = "iif", meta(4), T::IFINDEX, "the index of the arriving interface; 0 for the host's own packets.";
        OIF: u32 = "oif", meta(5), T::IFINDEX, "the index of the leaving interface.";
        LENGTH: u32 = "meta length", meta(0), T::INTEGER, "the length in bytes.";
        PROTOCOL: u16 = "meta protocol", meta(1), T::ETHER_TYPE, "the EtherType.";
        PRIORITY: u32 = "meta priority", meta(2), T::CLASS, "the traffic-control class. It can be set.";
        IIFTYPE: u16 = "meta iiftype", meta(8), T::IFTYPE, "the kind of the arriving interface; 1 is Ethernet.";
        OIFTYPE: u16 = "meta oiftype", meta(9), T::IFTYPE, "the kind of the leaving interface.";
        SKUID: u32 = "meta skuid", meta(10), T::UID, "the user who owns the socket.";
        SKGID: u32 = "meta skgid", meta(11), T::GID, "the group that owns the socket.";
        NFTRACE: u8 = "meta nftrace", meta(12), T::big(8), "set it to 1 to trace the packet.";
        RTCLASSID: u32 = "meta rtclassid", meta(13), T::REALM, "the realm of the route.";
        SECMARK: u32 = "meta secmark", meta(14), T::INTEGER, "the number of its security label. It can be set.";
        IBRNAME: IfName = "meta ibrname", meta(17), T::IFNAME, "the bridge of the arriving port.";
        OBRNAME: IfName = "meta obrname", meta(18), T::IFNAME, "the bridge of the leaving port.";
        IBRPVID: u16 = "meta ibrpvid", meta(28), T::native(16), "the VLAN that the arriving port gives untagged frames.";
        IBRVPROTO: u16 = "meta ibrvproto", meta(29), T::ETHER_TYPE, "the EtherType of that bridge's tags.";
        PKTTYPE: PacketType = "meta pkttype", meta(19), T::PACKET_TYPE, "whom the link layer addressed. It can be set.";
        CPU: u32 = "meta cpu", meta(20), T::INTEGER, "the processor that handles the packet.";
        IIFGROUP: u32 = "iifgroup", meta(21), T::DEVGROUP, "the group of the arriving interface.";
        OIFGROUP: u32 = "oifgroup", meta(22), T::DEVGROUP, "the group of the leaving interface.";
        CGROUP: u32 = "meta cgroup", meta(23), T::INTEGER, "the socket's class in cgroup v1's `net_cls`. For v2 see [`socket::cgroup`](crate::socket::cgroup).";
        RANDOM: u32 = "meta random", meta(24), T::big(32), "a random number.";
        SECPATH: bool = "meta ipsec", meta(25), T::BOOLEAN, "whether it arrived through IPsec. Also called `meta secpath`.";
        IIFKIND: IfName = "meta iifkind", meta(26), T::IFNAME, "the driver of the arriving interface, such as `veth`.";
        OIFKIND: IfName = "meta oifkind", meta(27), T::IFNAME, "the driver of the leaving interface.";
        TIME: u64 = "meta time", meta(30), T::DATE, "the nanoseconds since 1970. `nft` has text only for whole seconds.";
        DAY: u8 = "meta day", meta(31), T::DAY, "the day of the week; 0 is Sunday.";
        HOUR: u32 = "meta hour", meta(32), T::HOUR, "the seconds since midnight, in UTC.";
        SDIF: u32 = "meta sdif", meta(33), T::IFINDEX, "the index of the arriving interface, if that is part of a VRF.";
        SDIFNAME: IfName = "meta sdifname", meta(34), T::IFNAME, "its name.";
    }
}

/// The tracked connection of a packet. `ORIGINAL_*` is what its first packet had before any NAT.
pub mod ct {
    fields! {
        STATE: CtState = "ct state", ct(0, NONE), T::CT_STATE, "how the packet relates to the connection.";
        STATUS: CtStatus = "ct status", ct(2, NONE), T::CT_STATUS, "what has happened to the connection.";
        ORIGINAL_PROTO_DST: u16 = "ct original proto-dst", ct(12, ORIGINAL), T::PORT, "the port that the client asked for.";
        ORIGINAL_IP_DADDR: Ipv4Addr = "ct original ip daddr", ct(20, ORIGINAL), T::IPV4, "the address that the client asked for.";
        ORIGINAL_IP6_DADDR: Ipv6Addr = "ct original ip6 daddr", ct(22, ORIGINAL), T::IPV6, "the address that the client asked for.";
        ORIGINAL_PROTO_SRC: u16 = "ct original proto-src", ct(11, ORIGINAL), T::PORT, "the client's port.";
        ORIGINAL_IP_SADDR: Ipv4Addr = "ct original ip saddr", ct(19, ORIGINAL), T::IPV4, "the client's address.";
        ORIGINAL_IP6_SADDR: Ipv6Addr = "ct original ip6 saddr", ct(21, ORIGINAL), T::IPV6, "the client's address.";
        REPLY_PROTO_DST: u16 = "ct reply proto-dst", ct(12, REPLY), T::PORT, "the port that replies go to.";
        REPLY_IP_DADDR: Ipv4Addr = "ct reply ip daddr", ct(20, REPLY), T::IPV4, "the address that replies go to.";
        REPLY_IP6_DADDR: Ipv6Addr = "ct reply ip6 daddr", ct(22, REPLY), T::IPV6, "the address that replies go to.";
        REPLY_PROTO_SRC: u16 = "ct reply proto-src", ct(11, REPLY), T::PORT, "the port that replies come from.";
        REPLY_IP_SADDR: Ipv4Addr = "ct reply ip saddr", ct(19, REPLY), T::IPV4, "the address that replies come from.";
        REPLY_IP6_SADDR: Ipv6Addr = "ct reply ip6 saddr", ct(21, REPLY), T::IPV6, "the address that replies come from.";
        DIRECTION: u8 = "ct direction", ct(1, NONE), T::CT_DIR, "0 for a packet from the client, and 1 for a reply.";
        MARK: u32 = "ct mark", ct(3, NONE), T::MARK, "the connection's mark. It can be set.";
        SECMARK: u32 = "ct secmark", ct(4, NONE), T::INTEGER, "the number of its security label. It can be set.";
        EXPIRATION: u32 = "ct expiration", ct(5, NONE), T::TIME, "the milliseconds that it has left.";
        HELPER: IfName = "ct helper", ct(6, NONE), T::STRING, "the name of the helper that expected it, such as `ftp`.";
        L3PROTO: IpVersion = "ct l3proto", ct(7, NONE), T::NFPROTO, "the IP version.";
        PROTOCOL: Proto = "ct protocol", ct(10, NONE), T::PROTO, "the transport protocol.";
        LABEL: CtLabels = "ct label", ct(13, NONE), T::CT_LABEL, "its labels. Setting it adds to them.";
        EVENT: u32 = "ct event", ct(18, NONE), T::CT_EVENT, "set it to the bits of the events that conntrack should report.";
        ID: u32 = "ct id", ct(23, NONE), T::big(32), "the id of its entry.";
        PACKETS: u64 = "ct packets", ct(14, NONE), T::native(64), "the packets so far.";
        ORIGINAL_PACKETS: u64 = "ct original packets", ct(14, ORIGINAL), T::native(64), "the packets from the client.";
        REPLY_PACKETS: u64 = "ct reply packets", ct(14, REPLY), T::native(64), "the packets to the client.";
        BYTES: u64 = "ct bytes", ct(15, NONE), T::native(64), "the bytes so far.";
        ORIGINAL_BYTES: u64 = "ct original bytes", ct(15, ORIGINAL), T::native(64), "the bytes from the client.";
        REPLY_BYTES: u64 = "ct reply bytes", ct(15, REPLY), T::native(64), "the bytes to the client.";
        AVGPKT: u64 = "ct avgpkt", ct(16, NONE), T::native(64), "the mean length of its packets.";
        ORIGINAL_AVGPKT: u64 = "ct original avgpkt", ct(16, ORIGINAL), T::native(64), "the mean length from the client.";
        REPLY_AVGPKT: u64 = "ct reply avgpkt", ct(16, REPLY), T::native(64), "the mean length to the client.";
        ZONE: u16 = "ct zone", ct(17, NONE), T::native(16), "the zone. It can be set before tracking.";
        ORIGINAL_ZONE: u16 = "ct original zone", ct(17, ORIGINAL), T::native(16), "the zone of packets from the client.";
        REPLY_ZONE: u16 = "ct reply zone", ct(17, REPLY), T::native(16), "the zone of packets to the client.";
    }
}

/// The packet's route. A rule that reads it applies only once the packet is routed.
pub mod rt {
    fields! {
        CLASSID: u32 = "rt classid", route(0), T::REALM, "the realm.";
        IP_NEXTHOP: Ipv4Addr = "rt ip nexthop", route(1), T::IPV4, "the next IPv4 hop.";
        IP6_NEXTHOP: Ipv6Addr = "rt ip6 nexthop", route(2), T::IPV6, "the next IPv6 hop.";
        MTU: u16 = "rt mtu", route(3), T::native(16), "the largest TCP segment that fits the routes both ways. Set [`tcp::MAXSEG`](crate::tcp::MAXSEG) to it to clamp the MSS.";
        IPSEC: bool = "rt ipsec", route(4), T::BOOLEAN, "whether it will leave through IPsec.";
    }
}

/// The local socket that sent a packet or will get it. A rule that reads it applies only if there
/// is one.
pub mod socket {
    fields! {
        TRANSPARENT: bool = "socket transparent", socket(0), T::big(8), "whether it has `IP_TRANSPARENT`.";
        MARK: u32 = "socket mark", socket(1), T::MARK, "its `SO_MARK`.";
        WILDCARD: bool = "socket wildcard", socket(2), T::big(8), "whether it is bound to every address.";
    }

    /// `socket cgroupv2 level N`: the id of the socket's cgroup, or of its ancestor, that lies
    /// `level` directories below the root of cgroup v2. Needs Linux 5.13.
    ///
    /// An id is the inode number of the cgroup's directory. It changes if the cgroup is made again.
    pub fn cgroup(level: u8) -> Expr<u64> {
        call(Kind::Socket.with([3, level.into()]))
    }
}

/// The operating system that a SYN seems to come from, by the fingerprints that `nft` loads.
pub mod osf {
    fields! {
        NAME: IfName = "osf name", Source::Call(Kind::Osf.with([0, 0])), T::STRING, "its name.";
        VERSION: IfName = "osf version", Source::Call(Kind::Osf.with([0, 1])), T::STRING, "its name and version.";
        LOOSE_NAME: IfName = "osf ttl loose name", Source::Call(Kind::Osf.with([1, 0])), T::STRING, "its name, allowing a lower TTL.";
        LOOSE_VERSION: IfName = "osf ttl loose version", Source::Call(Kind::Osf.with([1, 1])), T::STRING, "its name and version, allowing a lower TTL.";
        ANY_TTL_NAME: IfName = "osf ttl skip name", Source::Call(Kind::Osf.with([2, 0])), T::STRING, "its name, ignoring the TTL.";
        ANY_TTL_VERSION: IfName = "osf ttl skip version", Source::Call(Kind::Osf.with([2, 1])), T::STRING, "its name and version, ignoring the TTL.";
    }
}

/// The IPsec state that a packet arrived through (`IN_*`) or will leave through (`OUT_*`).
pub mod ipsec {
    fields! {
        IN_IP_DADDR: Ipv4Addr = "ipsec in ip daddr", ipsec(1, 0), T::IPV4, "the tunnel's destination.";
        OUT_IP_DADDR: Ipv4Addr = "ipsec out ip daddr", ipsec(1, 1), T::IPV4, "the tunnel's destination.";
        IN_IP6_DADDR: Ipv6Addr = "ipsec in ip6 daddr", ipsec(2, 0), T::IPV6, "the tunnel's destination.";
        OUT_IP6_DADDR: Ipv6Addr = "ipsec out ip6 daddr", ipsec(2, 1), T::IPV6, "the tunnel's destination.";
        IN_IP_SADDR: Ipv4Addr = "ipsec in ip saddr", ipsec(3, 0), T::IPV4, "the tunnel's source.";
        OUT_IP_SADDR: Ipv4Addr = "ipsec out ip saddr", ipsec(3, 1), T::IPV4, "the tunnel's source.";
        IN_IP6_SADDR: Ipv6Addr = "ipsec in ip6 saddr", ipsec(4, 0), T::IPV6, "the tunnel's source.";
        OUT_IP6_SADDR: Ipv6Addr = "ipsec out ip6 saddr", ipsec(4, 1), T::IPV6, "the tunnel's source.";
        IN_REQID: u32 = "ipsec in reqid", ipsec(5, 0), T::INTEGER, "the id that ties it to a policy.";
        OUT_REQID: u32 = "ipsec out reqid", ipsec(5, 1), T::INTEGER, "the id that ties it to a policy.";
        IN_SPI: u32 = "ipsec in spi", ipsec(6, 0), T::big(32), "the security association.";
        OUT_SPI: u32 = "ipsec out spi", ipsec(6, 1), T::big(32), "the security association.";
    }

    /// `ipsec in spnum N`: a field of this module, for a later one of several nested states.
    /// Any other field is refused at commit.
    pub fn nth<V>(field: Expr<V>, index: u8) -> Expr<V> {
        let [key, direction, ..] = match field.0.call() {
            Some(first) if first.kind == Kind::Ipsec => first.numbers,
            _ => Default::default(),
        };
        call(Kind::Ipsec.with([key, direction, index.into()]))
    }
}
