//! The less common statements, objects and options, against what `nft` makes of the intended text.

use std::net::{Ipv4Addr, SocketAddr};

use nftwire::prelude::*;
use nftwire::{
    Base, CtLabels, CtPhase, Expr, LogFlags, NatKind, Object, ObjectKind, PacketType, Quota,
    RawExpression, Synproxy, Update, UpdateKind, ipsec,
};

use crate::rules::{IP, V4, always, check, map, set, when};
use crate::support::*;

#[test]
#[rustfmt::skip]
fn below_ip() {
    let mac: MacAddr = parse("02:00:5E:10:00:01");
    check(&[Family::Bridge, Family::Netdev], [
        ("ether saddr 02:00:5e:10:00:01", when(ether::SADDR.eq(mac))),
        ("ether daddr & 01:00:00:00:00:00 != 00:00:00:00:00:00", when(ether::DADDR.any_of([1, 0, 0, 0, 0, 0].into()))),
        ("ether type != { ip, ip6, arp }", when(ether::TYPE.ne([ether::IP, ether::IP6, ether::ARP]))),
        ("vlan id 100 vlan pcp set 3", when(vlan::ID.eq(100)).set(vlan::PCP, 3)),
        ("ether type 8021ad vlan id 7", when(ether::TYPE.eq(ether::QINQ)).when(vlan::ID.eq(7))),
        ("meta protocol arp arp operation reply", when(arp::OPERATION.eq(arp::REPLY))),
        ("meta pkttype broadcast", when(meta::PKTTYPE.eq(PacketType::BROADCAST))),
        ("meta protocol ip6 icmpv6 type nd-neighbor-advert @th,64,128 0xfd000000000000000000000000000001",
            when(icmpv6::TYPE.eq(icmpv6::ND_NEIGHBOR_ADVERT)).when(payload::ipv6_at(Base::Transport, 8).eq(v6("fd00::1")))),
        ("@nh,512,48 0x02005e100001", when(payload::mac_at(Base::Network, 64).eq(mac))),
        ("@nh,512,32 & 0xff000000 == 0x0a000000", when(payload::ipv4_at(Base::Network, 64).eq(net("10.0.0.0/8")))),
    ]);
    check(&[Family::Netdev], [
        ("fwd to \"lo\"", always().fwd(1)),
        ("dup to \"lo\"", always().dup(1)),
        ("fwd ip to 10.0.0.1 device \"lo\"", always().fwd_via(v4("10.0.0.1"), 1)),
        ("fwd ip6 to fd00::1 device \"lo\"", always().fwd_via(any("fd00::1"), 1)),
        ("fwd ip to ip daddr map @aliases device \"lo\"", always().fwd_via(ip::DADDR.map::<Ipv4Addr>(&map("aliases")), 1)),
        ("fwd to meta mark map { 1 : \"lo\" }", always().fwd(meta::MARK.map_of(meta::IIF, [(1, 1)]))),
    ]);
    for bad in ["", "02:00:5e:10:00", "02:00:5e:10:00:01:02", "2:0:5e:10:0:1", "+2:00:5e:10:00:01"] {
        assert!(bad.parse::<MacAddr>().unwrap_err().to_string().contains("is no MAC address"));
    }
}

#[test]
#[rustfmt::skip]
fn in_any_ip_family() {
    let (tcp, label) = (|| when(meta::L4PROTO.eq(Proto::TCP)), |bit| CtLabels::bit(bit).unwrap());
    let mut ranges = Map::verdicts("", tcp::DPORT);
    ranges.insert_range(1..=1023, Verdict::Drop);
    ranges.insert(8080, Verdict::Accept);
    check(IP, [
        ("tcp flags syn tcp option maxseg size set rt mtu", when(tcp::FLAGS.any_of(TcpFlags::SYN)).set(tcp::MAXSEG, rt::MTU)),
        ("tcp option 254 exists", when(tcp::has_option(254).eq(true))),
        ("tcp option @254,16,16 0xf989", when(tcp::option_at::<u16>(254, 2).eq(0xf989))),
        ("reset tcp option timestamp", always().reset_tcp_option(8)),
        ("sctp chunk data flags 3", when(sctp::chunk_flags(0).eq(3))),
        ("sctp chunk init length > 20", when(sctp::chunk_length(1).gt(20))),
        ("ipsec in spnum 1 reqid 7", when(ipsec::nth(ipsec::IN_REQID, 1).eq(7))),
        ("fib saddr . mark . iif oif missing", when(fib::saddr().mark().iif().exists().eq(false))),
        ("fib daddr . oif type local", when(fib::daddr().oif().address_type().eq(AddrType::LOCAL))),
        ("fib daddr . mark oifname \"eth0\"", when(fib::daddr().mark().interface_name().eq("eth0"))),
        ("ct label 3,127", when(ct::LABEL.any_of(label(3) | label(127)))),
        ("ct label set 9", always().set(ct::LABEL, label(9))),
        ("meta hour 3600-7200", when(meta::HOUR.eq(3600..=7200))),
        ("meta mark set numgen random mod 4 offset 10", always().set(meta::MARK, numgen::random_from(10, 4))),
        ("meta mark set symhash mod 4 offset 10", always().set(meta::MARK, hash::symhash_from(10, 4))),
        ("meta mark set ct mark << 8", always().set(meta::MARK, ct::MARK.shift_left(8))),
        ("tcp dport != { 1, 5 }", when(!tcp::DPORT.one_of([1, 5]))),
        ("tcp dport >= 9", when(!tcp::DPORT.lt(9))),
        ("tcp dport vmap { 1-1023 : drop, 8080 : accept }", always().vmap_inline(tcp::DPORT, ranges)),
        ("ct count 5", always().ct_count(5)),
        ("log flags tcp sequence flags skuid", always().log(Log::new().flags(LogFlags::TCP_SEQUENCE | LogFlags::SKUID))),
        ("log group 2 snaplen 64 queue-threshold 8", always().log(Log::new().group(2).snap_len(64).queue_threshold(8))),
        ("synproxy mss 1460 wscale 7 timestamp sack-perm", always().synproxy(Synproxy::new().mss(1460).window_scale(7).timestamp().sack_perm())),
        ("meta l4proto tcp tproxy to :3128", tcp().tproxy(3128)),
        ("meta l4proto tcp redirect to :80-89 random", tcp().nat(NatKind::Redirect, 80..=89, NatFlags::RANDOM)),
        ("meta l4proto tcp dnat to :8080", tcp().dnat(8080)),
    ]);
}

#[test]
#[rustfmt::skip]
fn for_ipv4() {
    let mut pool = Map::ranges("", ip::SADDR, ip::SADDR);
    pool.insert(v4("10.0.0.1"), v4("192.0.2.1")..=v4("192.0.2.9"));
    let each = |name, state| Update::new(UpdateKind::Add, &set(name), ip::SADDR).each(state);
    check(V4, [
        ("update @last-mark { ip saddr : 7 }", always().update_map(&map("last-mark"), ip::SADDR, Expr::constant(7_u32))),
        ("snat ip to ip saddr map { 10.0.0.1 : 192.0.2.1-192.0.2.9 }", always().snat(ip::SADDR.map_inline(pool.for_nat()))),
        ("goto { ip ttl 1 drop; }", always().goto_inline([when(ip::TTL.eq(1)).drop()])),
        ("icmp id { 22, 34 }", when(icmp::ID.eq([22, 34]))),
        ("icmp type echo-request icmp sequence 1", when(icmp::TYPE.eq(icmp::ECHO_REQUEST)).when(icmp::SEQUENCE.eq(1))),
        ("meta l4proto tcp tproxy ip to 127.0.0.1:3128", when(meta::L4PROTO.eq(Proto::TCP)).tproxy(parse::<SocketAddr>("127.0.0.1:3128"))),
        ("add @clients { ip saddr ct count over 2 } drop", always().change(each("clients", always().ct_count_over(2))).drop()),
        ("add @recent { ip saddr timeout 1h quota over 1000 bytes }", always().change(each("recent", always().quota(Quota::over(1000))).timeout(HOUR))),
        ("meta mark set jhash ip saddr mod 4 offset 1", always().set(meta::MARK, hash::jhash_from(1, ip::SADDR, 4, None))),
    ]);
    check(&[Family::Ip], [
        ("dup to 10.0.0.1", always().dup_via(v4("10.0.0.1"))),
        ("dup to 10.0.0.1 device \"lo\"", always().dup_via_device(v4("10.0.0.1"), 1)),
        ("@nh,64,8 set 9", always().overwrite(payload::at::<u8>(Base::Network, 8), 9)),
    ]);
}

#[test]
#[rustfmt::skip]
fn named_objects_and_options_of_sets() {
    let mut table = Table::new(Family::Ip, "t");
    let ids = [
        Object::new_counter("c").comment("all"),
        Object::quota("q", Quota::over(1 << 20)),
        Object::limit("l", Limit::packets(9, MINUTE)),
        Object::ct_helper("h", "ftp", Proto::TCP, Family::Ip),
        Object::ct_timeout("p", Proto::TCP, Family::Ip, [(CtPhase::Established, HOUR), (CtPhase::Close, SECOND)]),
        Object::ct_expectation("e", Proto::TCP, Family::Ip, 5432, MINUTE, 12),
        Object::synproxy("y", Synproxy::new().mss(1460).window_scale(7).timestamp()),
    ].map(|object| table.add_named(object));
    let quotas = table.add_map(Map::objects("quotas", tcp::DPORT, ObjectKind::QUOTA));
    table[&quotas].insert(80, ids[1].clone());
    let pools = table.add_map(Map::ranges("pools", ip::SADDR, ip::SADDR));
    table[&pools].insert(v4("10.0.0.1"), v4("192.0.2.1")..=v4("192.0.2.9"));
    let slowed = table.add_set(Set::new("slowed", ip::SADDR).each(always().limit(Limit::packets(1, SECOND))));
    table[&slowed].insert(v4("10.0.0.1"));
    table[&slowed].insert(v4("10.0.0.2")).state(always().limit(Limit::packets(7, SECOND)));
    let merged = table.add_set(Set::new("merged", tcp::DPORT).auto_merge().save_memory());
    table[&merged].extend([1, 2, 3]);
    table.add_set(Set::new("swept", tcp::DPORT).gc_interval(MINUTE));
    let mut helpers = Map::objects("", tcp::DPORT, ObjectKind::CT_HELPER);
    helpers.insert(21, ids[3].clone());
    let chain = table.add_chain(Chain::new("c"));
    table[&chain].extend(ids.iter().map(|id| always().apply(id)));
    table[&chain].extend([
        always().apply_map(tcp::DPORT, &quotas),
        always().apply_inline(tcp::DPORT, helpers),
        always().snat(ip::SADDR.map(&pools.for_nat())),
    ]);
    assert_eq!(table[&quotas].get(&80).as_ref(), Some(&ids[1]));
    assert_eq!(table[&pools].get(&v4("10.0.0.1")), Some(v4("192.0.2.1")..=v4("192.0.2.9")));
    assert_means(&mut connect(), &table, r#"table ip t {
        counter c { comment "all"; }
        quota q { over 1 mbytes }
        limit l { rate 9/minute }
        ct helper h { type "ftp" protocol tcp; }
        ct timeout p { protocol tcp; policy = { established : 3600, close : 1 }; }
        ct expectation e { protocol tcp; dport 5432; timeout 1m; size 12; }
        synproxy y { mss 1460; wscale 7; timestamp; }
        map quotas { type inet_service : quota; elements = { 80 : "q" }; }
        map pools { typeof ip saddr : interval ip saddr; elements = { 10.0.0.1 : 192.0.2.1-192.0.2.9 }; }
        set slowed { typeof ip saddr; limit rate 1/second; elements = { 10.0.0.1, 10.0.0.2 limit rate 7/second }; }
        set merged { typeof tcp dport; policy memory; flags interval; auto-merge; elements = { 1-3 }; }
        set swept { typeof tcp dport; flags timeout; gc-interval 1m; }
        chain c {
            counter name "c"; quota name "q"; limit name "l"; ct helper set "h"; ct timeout set "p"
            ct expectation set "e"; synproxy name "y"
            quota name tcp dport map @quotas
            ct helper set tcp dport map { 21 : "h" }
            snat ip to ip saddr map @pools
        }
    }"#);
}

#[test]
fn a_raw_expression_nests_attributes() {
    let word = u32::to_be_bytes;
    let drop = RawExpression::new("immediate")
        .attribute(1, word(0))
        .nested(2, |data| data.nested(2, |it| it.attribute(1, word(0))));
    let (mut kernel, mut table) = (connect(), Table::new(Family::Ip, "t"));
    let chain = table.add_chain(Chain::new("c"));
    table[&chain].push(always().raw(drop));
    kernel.reconcile(&table).unwrap();
    assert!(read(&mut kernel, &table) == table);
    assert_eq!(take_listing()[2], "drop");
}
