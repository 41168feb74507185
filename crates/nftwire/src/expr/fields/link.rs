//! Ethernet, VLAN tags and ARP.

/// The Ethernet header. A rule that reads it applies only to Ethernet interfaces.
pub mod ether {
    fields! {
        DADDR: MacAddr = "ether daddr", at(Ether, 0, 1), T::ETHER, "the destination address.";
        SADDR: MacAddr = "ether saddr", at(Ether, 48, 2), T::ETHER, "the source address.";
        TYPE: u16 = "ether type", at(Ether, 96, 3), T::ETHER_TYPE, "what follows, which is [`VLAN`] if the frame is tagged. `meta::PROTOCOL` looks past a tag.";
    }

    names! { u16:
        IP = 0x0800, "The EtherType of IPv4.";
        ARP = 0x0806, "The EtherType of ARP.";
        VLAN = 0x8100, "The EtherType of an 802.1Q tag.";
        IP6 = 0x86dd, "The EtherType of IPv6.";
        QINQ = 0x88a8, "The EtherType of an 802.1ad tag.";
    }
}

/// The outer VLAN tag. A rule that reads it applies only to frames with an 802.1Q tag, unless it
/// has tested for [`ether::QINQ`](crate::ether::QINQ).
pub mod vlan {
    fields! {
        PCP: u8 = "vlan pcp", at(Vlan, 112, 1), T::big(3), "the priority, below 8.";
        DEI: u8 = "vlan dei", at(Vlan, 115, 2), T::big(1), "1 if the frame may be dropped first.";
        ID: u16 = "vlan id", at(Vlan, 116, 4), T::big(12), "the network, below 4,096.";
        TYPE: u16 = "vlan type", at(Vlan, 128, 5), T::ETHER_TYPE, "the EtherType of what follows the tag.";
    }
}

/// The ARP header. A rule that reads it applies only to ARP. The addresses are where ARP for IPv4
/// over Ethernet has them.
pub mod arp {
    fields! {
        HTYPE: u16 = "arp htype", at(Arp, 0, 1), T::big(16), "the kind of link; 1 is Ethernet.";
        PTYPE: u16 = "arp ptype", at(Arp, 16, 2), T::ETHER_TYPE, "the EtherType of the addresses to resolve.";
        HLEN: u8 = "arp hlen", at(Arp, 32, 3), T::big(8), "the length of a hardware address.";
        PLEN: u8 = "arp plen", at(Arp, 40, 4), T::big(8), "the length of a protocol address.";
        OPERATION: u16 = "arp operation", at(Arp, 48, 5), T::ARP_OP, "[`REQUEST`] or [`REPLY`].";
        SADDR_ETHER: MacAddr = "arp saddr ether", at(Arp, 64, 6), T::ETHER, "the sender's hardware address.";
        SADDR_IP: Ipv4Addr = "arp saddr ip", at(Arp, 112, 7), T::IPV4, "the sender's IP address.";
        DADDR_ETHER: MacAddr = "arp daddr ether", at(Arp, 144, 8), T::ETHER, "the target's hardware address.";
        DADDR_IP: Ipv4Addr = "arp daddr ip", at(Arp, 192, 9), T::IPV4, "the target's IP address.";
    }

    names! { u16:
        REQUEST = 1, "The operation that asks who has an address.";
        REPLY = 2, "The operation that answers.";
    }
}
