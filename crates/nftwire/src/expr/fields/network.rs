//! IPv4 and IPv6 with their options and extension headers, and their control messages.

/// The IPv4 header. A rule that reads it applies only to IPv4 packets.
pub mod ip {
    fields! {
        SADDR: Ipv4Addr = "ip saddr", at(Ip, 96, 11), T::IPV4, "the source address.";
        DADDR: Ipv4Addr = "ip daddr", at(Ip, 128, 12), T::IPV4, "the destination address.";
        VERSION: u8 = "ip version", at(Ip, 0, 1), T::big(4), "the version, 4.";
        HDRLENGTH: u8 = "ip hdrlength", at(Ip, 4, 2), T::big(4), "the header's length, in words of 4 bytes.";
        DSCP: u8 = "ip dscp", at(Ip, 8, 3), T::DSCP, "the traffic class, below 64.";
        ECN: u8 = "ip ecn", at(Ip, 14, 4), T::ECN, "the congestion notice, below 4.";
        LENGTH: u16 = "ip length", at(Ip, 16, 5), T::big(16), "the length, with the header.";
        ID: u16 = "ip id", at(Ip, 32, 6), T::big(16), "the identification of fragments.";
        FRAG_OFF: u16 = "ip frag-off", at(Ip, 48, 7), T::big(16), "the fragment flags and offset.";
        TTL: u8 = "ip ttl", at(Ip, 64, 8), T::big(8), "the hops left.";
        PROTOCOL: Proto = "ip protocol", at(Ip, 72, 9), T::PROTO, "the transport protocol.";
        CHECKSUM: u16 = "ip checksum", at(Ip, 80, 10), T::big(16), "the header's checksum.";
        HAS_RR: bool = "ip option rr", has(IpOptions, 7), T::BOOLEAN, "whether it has the option for recording the route.";
        RR_LENGTH: u8 = "ip option rr length", part(IpOptions, 7, 8, 2), T::big(8), "that option's length.";
        RR_PTR: u8 = "ip option rr ptr", part(IpOptions, 7, 16, 4), T::big(8), "where its next address is.";
        RR_ADDR: Ipv4Addr = "ip option rr addr", part(IpOptions, 7, 24, 5), T::big(32), "its first address.";
        HAS_LSRR: bool = "ip option lsrr", has(IpOptions, 131), T::BOOLEAN, "whether it has the option for a loose source route.";
        LSRR_LENGTH: u8 = "ip option lsrr length", part(IpOptions, 131, 8, 2), T::big(8), "that option's length.";
        LSRR_PTR: u8 = "ip option lsrr ptr", part(IpOptions, 131, 16, 4), T::big(8), "where its next address is.";
        LSRR_ADDR: Ipv4Addr = "ip option lsrr addr", part(IpOptions, 131, 24, 5), T::big(32), "its first address.";
        HAS_SSRR: bool = "ip option ssrr", has(IpOptions, 137), T::BOOLEAN, "whether it has the option for a strict source route.";
        SSRR_LENGTH: u8 = "ip option ssrr length", part(IpOptions, 137, 8, 2), T::big(8), "that option's length.";
        SSRR_PTR: u8 = "ip option ssrr ptr", part(IpOptions, 137, 16, 4), T::big(8), "where its next address is.";
        SSRR_ADDR: Ipv4Addr = "ip option ssrr addr", part(IpOptions, 137, 24, 5), T::big(32), "its first address.";
        HAS_RA: bool = "ip option ra", has(IpOptions, 148), T::BOOLEAN, "whether it has the option for a router alert.";
        RA_LENGTH: u8 = "ip option ra length", part(IpOptions, 148, 8, 2), T::big(8), "that option's length.";
        RA_VALUE: u16 = "ip option ra value", part(IpOptions, 148, 16, 3), T::big(16), "its value.";
    }
}

/// The IPv6 header. A rule that reads it applies only to IPv6 packets.
pub mod ip6 {
    fields! {
        SADDR: Ipv6Addr = "ip6 saddr", at(Ip6, 64, 8), T::IPV6, "the source address.";
        DADDR: Ipv6Addr = "ip6 daddr", at(Ip6, 192, 9), T::IPV6, "the destination address.";
        VERSION: u8 = "ip6 version", at(Ip6, 0, 1), T::big(4), "the version, 6.";
        DSCP: u8 = "ip6 dscp", at(Ip6, 4, 2), T::DSCP, "the traffic class, below 64.";
        ECN: u8 = "ip6 ecn", at(Ip6, 10, 3), T::ECN, "the congestion notice, below 4.";
        FLOWLABEL: U24 = "ip6 flowlabel", at(Ip6, 12, 4), T::big(20), "the flow label, of 20 bits.";
        LENGTH: u16 = "ip6 length", at(Ip6, 32, 5), T::big(16), "the length, without the header.";
        NEXTHDR: Proto = "ip6 nexthdr", at(Ip6, 48, 6), T::PROTO, "the next header, which may be an extension header.";
        HOPLIMIT: u8 = "ip6 hoplimit", at(Ip6, 56, 7), T::big(8), "the hops left.";
    }
}

/// IPv6's extension headers. A rule that reads a field of one applies only to packets that have it.
pub mod exthdr {
    fields! {
        HAS_HBH: bool = "exthdr hbh", has(Ip6Headers, 0), T::BOOLEAN, "whether it has a hop-by-hop header.";
        HBH_NEXTHDR: Proto = "hbh nexthdr", part(Ip6Headers, 0, 0, 1), T::PROTO, "what follows the hop-by-hop header.";
        HBH_HDRLENGTH: u8 = "hbh hdrlength", part(Ip6Headers, 0, 8, 2), T::big(8), "its length, in 8 bytes beyond the first 8.";
        HAS_RT: bool = "exthdr rt", has(Ip6Headers, 43), T::BOOLEAN, "whether it has a routing header.";
        RT_NEXTHDR: Proto = "rt nexthdr", part(Ip6Headers, 43, 0, 1), T::PROTO, "what follows the routing header.";
        RT_HDRLENGTH: u8 = "rt hdrlength", part(Ip6Headers, 43, 8, 2), T::big(8), "its length, in 8 bytes beyond the first 8.";
        RT_TYPE: u8 = "rt type", part(Ip6Headers, 43, 16, 3), T::big(8), "the kind of routing; 4 is by segments.";
        RT_SEG_LEFT: u8 = "rt seg-left", part(Ip6Headers, 43, 24, 4), T::big(8), "the hops that it still lists.";
        SRH_LAST_ENTRY: u8 = "srh last-entry", part(Ip6Headers, 43, 32, 1), T::big(8), "the index of the last segment. Test [`RT_TYPE`] first, as for all `SRH_*`.";
        SRH_FLAGS: u8 = "srh flags", part(Ip6Headers, 43, 40, 2), T::big(8), "the flags of segment routing.";
        SRH_TAG: u16 = "srh tag", part(Ip6Headers, 43, 48, 3), T::big(16), "the packet's class in segment routing.";
        SRH_SID_1: Ipv6Addr = "srh sid[1]", part(Ip6Headers, 43, 64, 4), T::IPV6, "the first segment of the list.";
        SRH_SID_2: Ipv6Addr = "srh sid[2]", part(Ip6Headers, 43, 192, 5), T::IPV6, "the second.";
        HAS_FRAG: bool = "exthdr frag", has(Ip6Headers, 44), T::BOOLEAN, "whether it has a fragment header.";
        FRAG_NEXTHDR: Proto = "frag nexthdr", part(Ip6Headers, 44, 0, 1), T::PROTO, "what follows the fragment header.";
        FRAG_RESERVED: u8 = "frag reserved", part(Ip6Headers, 44, 8, 2), T::big(8), "its reserved byte.";
        FRAG_OFF: u16 = "frag frag-off", part(Ip6Headers, 44, 16, 3), T::big(13), "the fragment's offset, in 8 bytes.";
        FRAG_RESERVED2: u8 = "frag reserved2", part(Ip6Headers, 44, 29, 4), T::big(2), "its two reserved bits.";
        FRAG_MORE: u8 = "frag more-fragments", part(Ip6Headers, 44, 31, 5), T::big(1), "1 unless it is the last fragment.";
        FRAG_ID: u32 = "frag id", part(Ip6Headers, 44, 32, 6), T::big(32), "the identification of fragments.";
        HAS_DST: bool = "exthdr dst", has(Ip6Headers, 60), T::BOOLEAN, "whether it has a destination options header.";
        DST_NEXTHDR: Proto = "dst nexthdr", part(Ip6Headers, 60, 0, 1), T::PROTO, "what follows the destination options header.";
        DST_HDRLENGTH: u8 = "dst hdrlength", part(Ip6Headers, 60, 8, 2), T::big(8), "its length, in 8 bytes beyond the first 8.";
        HAS_MH: bool = "exthdr mh", has(Ip6Headers, 135), T::BOOLEAN, "whether it has a mobility header.";
        MH_NEXTHDR: Proto = "mh nexthdr", part(Ip6Headers, 135, 0, 1), T::PROTO, "what follows the mobility header.";
        MH_HDRLENGTH: u8 = "mh hdrlength", part(Ip6Headers, 135, 8, 2), T::big(8), "its length, in 8 bytes beyond the first 8.";
        MH_TYPE: u8 = "mh type", part(Ip6Headers, 135, 16, 3), T::MH_TYPE, "the kind of mobility message.";
        MH_RESERVED: u8 = "mh reserved", part(Ip6Headers, 135, 24, 4), T::big(8), "its reserved byte.";
        MH_CHECKSUM: u16 = "mh checksum", part(Ip6Headers, 135, 32, 5), T::big(16), "its checksum.";
    }
}

/// The ICMP header. A rule that reads it applies only to ICMP, and only over IPv4 unless it tests
/// the transport protocol itself. A field that only some messages have implies a test for those.
pub mod icmp {
    fields! {
        TYPE: u8 = "icmp type", at(Icmp, 0, 1), T::ICMP_TYPE, "the kind of message; 8 is an echo request.";
        CODE: u8 = "icmp code", at(Icmp, 8, 2), T::ICMP_CODE, "the detail of the type.";
        CHECKSUM: u16 = "icmp checksum", at(Icmp, 16, 3), T::big(16), "the checksum.";
        ID: u16 = "icmp id", Payload(Icmp, 32, 4, Pair([0, 8])), T::big(16), "the identifier of an echo.";
        SEQUENCE: u16 = "icmp sequence", Payload(Icmp, 48, 5, Pair([0, 8])), T::big(16), "the number of an echo.";
        GATEWAY: u32 = "icmp gateway", Payload(Icmp, 32, 6, One(5)), T::big(32), "the address in a redirect, as a number.";
        MTU: u16 = "icmp mtu", Payload(Icmp, 48, 7, One(3)), T::big(16), "the MTU in a destination unreachable.";
    }

    names! { u8:
        ECHO_REPLY = 0, "The type of an answer to a ping.";
        DESTINATION_UNREACHABLE = 3, "The type of an error of delivery, or of a packet that is too big.";
        REDIRECT = 5, "The type of advice to use another router.";
        ECHO_REQUEST = 8, "The type of a ping.";
        ROUTER_ADVERTISEMENT = 9, "The type of a router's announcement.";
        ROUTER_SOLICITATION = 10, "The type of a search for routers.";
        TIME_EXCEEDED = 11, "The type of the error for a packet that ran out of hops.";
        PARAMETER_PROBLEM = 12, "The type of the error for a bad header.";
        TIMESTAMP_REQUEST = 13, "The type of a question for the time.";
        TIMESTAMP_REPLY = 14, "The type of its answer.";
    }
}

/// The ICMPv6 header. It implies tests as [`icmp`](crate::icmp) does, for ICMPv6 and IPv6.
pub mod icmpv6 {
    fields! {
        TYPE: u8 = "icmpv6 type", at(Icmpv6, 0, 1), T::ICMPV6_TYPE, "the kind of message; 128 is an echo request.";
        CODE: u8 = "icmpv6 code", at(Icmpv6, 8, 2), T::ICMPV6_CODE, "the detail of the type.";
        CHECKSUM: u16 = "icmpv6 checksum", at(Icmpv6, 16, 3), T::big(16), "the checksum.";
        POINTER: u32 = "icmpv6 param-problem", Payload(Icmpv6, 32, 4, One(4)), T::big(32), "the offset of the fault in a parameter problem.";
        MTU: u32 = "icmpv6 mtu", Payload(Icmpv6, 32, 5, One(2)), T::big(32), "the MTU in a packet too big.";
        ID: u16 = "icmpv6 id", Payload(Icmpv6, 32, 6, Pair([128, 129])), T::big(16), "the identifier of an echo.";
        SEQUENCE: u16 = "icmpv6 sequence", Payload(Icmpv6, 48, 7, Pair([128, 129])), T::big(16), "the number of an echo.";
        MAX_DELAY: u16 = "icmpv6 max-delay", Payload(Icmpv6, 32, 8, One(130)), T::big(16), "the milliseconds in which to answer a listener query.";
    }

    names! { u8:
        DESTINATION_UNREACHABLE = 1, "The type of an error of delivery.";
        PACKET_TOO_BIG = 2, "The type of the error that reports a path's MTU.";
        TIME_EXCEEDED = 3, "The type of the error for a packet that ran out of hops.";
        PARAMETER_PROBLEM = 4, "The type of the error for a bad header.";
        ECHO_REQUEST = 128, "The type of a ping.";
        ECHO_REPLY = 129, "The type of an answer to a ping.";
        MLD_LISTENER_QUERY = 130, "The type of a question for multicast listeners.";
        MLD_LISTENER_REPORT = 131, "The type of a listener's answer.";
        MLD_LISTENER_DONE = 132, "The type of a listener's leaving.";
        ND_ROUTER_SOLICIT = 133, "The type of a search for routers.";
        ND_ROUTER_ADVERT = 134, "The type of a router's announcement.";
        ND_NEIGHBOR_SOLICIT = 135, "The type of a search for a neighbour.";
        ND_NEIGHBOR_ADVERT = 136, "The type of a neighbour's answer.";
        ND_REDIRECT = 137, "The type of advice to use another router.";
        MLD2_LISTENER_REPORT = 143, "The type of a listener's report in MLDv2.";
    }
}

/// The IGMP header. It implies tests as [`icmp`](crate::icmp) does, for IGMP and IPv4.
pub mod igmp {
    fields! {
        TYPE: u8 = "igmp type", at(Igmp, 0, 1), T::IGMP_TYPE, "the kind of message.";
        MRT: u8 = "igmp mrt", at(Igmp, 8, 3), T::big(8), "the tenths of a second in which to answer.";
        CHECKSUM: u16 = "igmp checksum", at(Igmp, 16, 2), T::big(16), "the checksum.";
    }
}
