//! Each rule that the builders can make, against what `nft` makes of the intended text.

use std::net::{Ipv4Addr, SocketAddr};

use nftwire::prelude::*;
use nftwire::{Base, ChainId, CounterId, LogLevel, MapId, Match, Quota, SetId};

use crate::support::*;

pub fn when(condition: Match) -> Rule {
    Rule::new().when(condition)
}

pub fn always() -> Rule {
    Rule::new()
}

pub fn set<K>(name: &str) -> SetId<K> {
    SetId::new(name)
}

pub fn map<K, V>(name: &str) -> MapId<K, V> {
    MapId::new(name)
}

const SURROUNDINGS: &str = "
    counter seen {}
    set hosts { typeof ip saddr; }
    set hosts6 { typeof ip6 saddr; }
    set ports { typeof th dport; }
    set marks { typeof meta mark; }
    set mark-ranges { typeof meta mark; flags interval; }
    set names { typeof iifname; }
    set services { typeof ip daddr . meta l4proto . th dport; }
    set services6 { typeof ip6 daddr . meta l4proto . th dport; }
    set guarded { typeof ip daddr . th dport . ip saddr; flags interval; }
    set marked { typeof meta mark . ip saddr; flags interval; }
    set recent { typeof ip saddr; size 99; flags dynamic, timeout; }
    set clients { typeof ip saddr; size 99; flags dynamic; }
    set sticky { typeof ip6 saddr . numgen inc mod 1; size 99; flags dynamic, timeout; }
    map last-mark { typeof ip saddr : meta mark; size 99; flags dynamic, timeout; }
    map marking { typeof ip saddr : meta mark; }
    map aliases { typeof ip daddr : ip daddr; }
    map port-map { typeof th dport : th dport; }
    map backends { typeof ip daddr . th dport . numgen random mod 1 : ip daddr . th dport; }
    map backends6 { typeof ip6 daddr . th dport . numgen random mod 1 : ip6 daddr . th dport; }
    map dispatch { typeof ip daddr . th dport : verdict; }
    chain other {}";

fn surroundings(family: Family) -> Table {
    let mut table = Table::new(family, "t");
    let slot = || numgen::random(1);
    table.add_counter("seen");
    table.add_set(Set::new("hosts", ip::SADDR));
    table.add_set(Set::new("hosts6", ip6::SADDR));
    table.add_set(Set::new("ports", th::DPORT));
    table.add_set(Set::new("marks", meta::MARK));
    table.add_set(Set::new("mark-ranges", meta::MARK).intervals());
    table.add_set(Set::new("names", meta::IIFNAME));
    table.add_set(Set::new("services", (ip::DADDR, meta::L4PROTO, th::DPORT)));
    table.add_set(Set::new(
        "services6",
        (ip6::DADDR, meta::L4PROTO, th::DPORT),
    ));
    table.add_set(Set::new("guarded", (ip::DADDR, th::DPORT, ip::SADDR)).intervals());
    table.add_set(Set::new("marked", (meta::MARK, ip::SADDR)).intervals());
    table.add_set(Set::new("recent", ip::SADDR).size(99).dynamic().timeouts());
    table.add_set(Set::new("clients", ip::SADDR).size(99).dynamic());
    table.add_set(
        Set::new("sticky", (ip6::SADDR, numgen::constant(0)))
            .size(99)
            .dynamic()
            .timeouts(),
    );
    table.add_map(
        Map::new("last-mark", ip::SADDR, meta::MARK)
            .size(99)
            .dynamic()
            .timeouts(),
    );
    table.add_map(Map::new("marking", ip::SADDR, meta::MARK));
    table.add_map(Map::new("aliases", ip::DADDR, ip::DADDR));
    table.add_map(Map::new("port-map", th::DPORT, th::DPORT));
    table.add_map(Map::new(
        "backends",
        (ip::DADDR, th::DPORT, slot()),
        (ip::DADDR, th::DPORT),
    ));
    table.add_map(Map::new(
        "backends6",
        (ip6::DADDR, th::DPORT, slot()),
        (ip6::DADDR, th::DPORT),
    ));
    table.add_map(Map::verdicts("dispatch", (ip::DADDR, th::DPORT)));
    table.add_chain(Chain::new("other"));
    table
}

#[track_caller]
pub fn check<const N: usize>(families: &[Family], cases: [(&str, Rule); N]) {
    let mut kernel = connect();
    for &family in families {
        let mut table = surroundings(family);
        let chain = table.add_chain(Chain::new("c"));
        table[&chain].extend(cases.iter().map(|case| case.1.clone()));
        let rules = cases.each_ref().map(|case| case.0).join("\n");
        assert_means(
            &mut kernel,
            &table,
            &format!("table {family} t {{ {SURROUNDINGS}\nchain c {{\n{rules}\n}}\n}}"),
        );
    }
}

pub const V4: &[Family] = &[Family::Ip, Family::Inet];
const V6: &[Family] = &[Family::Ip6, Family::Inet];
pub const IP: &[Family] = &[Family::Ip, Family::Ip6, Family::Inet];

#[test]
#[rustfmt::skip]
fn ipv4_headers() {
    check(&[Family::Ip, Family::Inet, Family::Bridge, Family::Netdev], [
        ("ip saddr 192.0.2.1", when(ip::SADDR.eq(v4("192.0.2.1")))),
        ("ip daddr != 192.0.2.1", when(ip::DADDR.ne(any("192.0.2.1")))),
        ("ip saddr 10.0.0.0/8", when(ip::SADDR.eq(net("10.1.2.3/8")))),
        ("ip saddr != 172.16.0.0/12", when(ip::SADDR.ne(net("172.16.0.0/12")))),
        ("ip daddr 192.0.2.9", when(IpVersion::V4.daddr().eq(net("192.0.2.9/32")))),
        ("ip daddr 0.0.0.0/0", when(ip::DADDR.eq(net("0.0.0.0/0")))),
        ("ip daddr 10.8.0.0/13", when(ip::DADDR.and(v4("255.248.0.0")).eq(v4("10.8.0.0")))),
        ("ip daddr & 0.0.0.255 == 0.0.0.1", when(ip::DADDR.and(v4("0.0.0.255")).eq(v4("0.0.0.1")))),
        ("ip saddr 10.0.0.5-10.0.1.7", when(ip::SADDR.eq(v4("10.0.0.5")..=v4("10.0.1.7")))),
        ("ip saddr != 10.0.0.5-10.0.1.7", when(ip::SADDR.ne(v4("10.0.0.5")..=v4("10.0.1.7")))),
        ("ip saddr 10.0.0.1 ip daddr 10.0.0.2", when(ip::SADDR.eq(v4("10.0.0.1"))).when(ip::DADDR.eq(v4("10.0.0.2")))),
        ("ip saddr { 10.0.0.1, 10.0.0.9 }", when(ip::SADDR.eq([v4("10.0.0.9"), v4("10.0.0.1")]))),
        ("ip saddr != { 10.0.0.0/7, 224.0.0.0/3 }",
            when(ip::SADDR.ne([net("10.0.0.0/8"), net("11.0.0.0/8"), net("10.9.0.0/16"), net("224.0.0.0/3")]))),
        ("ip protocol udp udp dport 53", when(ip::PROTOCOL.eq(Proto::UDP)).when(udp::DPORT.eq(53))),
        ("ip ttl < 2", when(ip::TTL.lt(2))),
        ("ip length >= 1400", when(ip::LENGTH.ge(1400))),
        ("ip id 513", when(ip::ID.eq(513))),
        ("ip frag-off & 0x1fff != 0", when(ip::FRAG_OFF.any_of(0x1fff))),
        ("ip dscp 46", when(ip::DSCP.eq(46))),
        ("ip dscp { 8, 46 }", when(ip::DSCP.eq([8, 46]))),
        ("ip ecn 3", when(ip::ECN.eq(3))),
        ("ip ttl set 64", always().set(ip::TTL, 64)),
        ("ip dscp set 10", always().set(ip::DSCP, 10)),
        ("ip ecn set 1", always().set(ip::ECN, 1)),
        ("ip daddr set 192.0.2.7", always().set(ip::DADDR, v4("192.0.2.7"))),
    ]);
}

#[test]
#[rustfmt::skip]
fn ipv6_headers() {
    check(&[Family::Ip6, Family::Inet, Family::Bridge, Family::Netdev], [
        ("ip6 saddr 2001:db8::1", when(ip6::SADDR.eq(v6("2001:db8::1")))),
        ("ip6 daddr 2001:db8::/32", when(IpVersion::V6.daddr().eq(net("2001:db8::/32")))),
        ("ip6 daddr != fe80::/10", when(ip6::DADDR.ne(net("fe80::/10")))),
        ("ip6 saddr fd00::5-fd00::1:9", when(ip6::SADDR.eq(v6("fd00::5")..=v6("fd00::1:9")))),
        ("ip6 saddr { ::/127, ff00::/8 }", when(ip6::SADDR.eq([net("::/127"), net("ff00::/8")]))),
        ("ip6 saddr & ::ffff == ::1", when(ip6::SADDR.and(v6("::ffff")).eq(v6("::1")))),
        ("ip6 nexthdr tcp", when(ip6::NEXTHDR.eq(Proto::TCP))),
        ("ip6 hoplimit 255", when(ip6::HOPLIMIT.eq(255))),
        ("ip6 length <= 1280", when(ip6::LENGTH.le(1280))),
        ("ip6 dscp 46", when(ip6::DSCP.eq(46))),
        ("ip6 ecn != 0", when(ip6::ECN.ne(0))),
        ("ip6 dscp set 10", always().set(ip6::DSCP, 10)),
        ("ip6 hoplimit set 1", always().set(ip6::HOPLIMIT, 1)),
    ]);
}

#[test]
#[rustfmt::skip]
fn transport_headers() {
    let tcp = || when(meta::L4PROTO.eq(Proto::TCP));
    check(&[Family::Ip, Family::Ip6, Family::Inet, Family::Bridge], [
        ("tcp dport 22", when(tcp::DPORT.eq(22))),
        ("tcp dport 23", tcp().when(tcp::DPORT.eq(23))),
        ("tcp dport 24", tcp().when(th::DPORT.eq(24))),
        ("tcp sport 1 tcp dport 2", when(tcp::SPORT.eq(1)).when(th::DPORT.eq(2))),
        ("meta l4proto tcp counter tcp dport 25", tcp().counter().when(th::DPORT.eq(25))),
        ("tcp dport 6000-6063", when(tcp::DPORT.eq(6000..=6063))),
        ("tcp dport > 1023", when(tcp::DPORT.gt(1023))),
        ("tcp dport { 80, 443 }", when(tcp::DPORT.eq([443, 80]))),
        ("tcp sport { 80, 443 }", when(tcp::SPORT.eq(&[443, 80][..]))),
        ("tcp dport 8080", when(tcp::DPORT.eq([8080]))),
        ("udp dport != { 0-9, 53, 60000-65535 }", when(udp::DPORT.ne([0..=9, 53..=53, 60000..=65535]))),
        ("meta l4proto { tcp, udp } th dport 53", when(meta::L4PROTO.eq([Proto::TCP, Proto::UDP])).when(th::DPORT.eq(53))),
        ("th sport 7", when(th::SPORT.eq(7))),
        ("udp sport 68 udp length 300", when(udp::SPORT.eq(68)).when(udp::LENGTH.eq(300))),
        ("sctp sport 9 sctp dport 2905", when(sctp::SPORT.eq(9)).when(sctp::DPORT.eq(2905))),
        ("tcp flags syn", when(tcp::FLAGS.any_of(TcpFlags::SYN))),
        ("tcp flags fin,rst", when(tcp::FLAGS.any_of(TcpFlags::FIN | TcpFlags::RST))),
        ("tcp flags == syn | ack", when(tcp::FLAGS.eq(TcpFlags::SYN | TcpFlags::ACK))),
        ("tcp flags & (syn | ack) == syn", when(tcp::FLAGS.and(TcpFlags::SYN | TcpFlags::ACK).eq(TcpFlags::SYN))),
        ("tcp window 0", when(tcp::WINDOW.eq(0))),
        ("tcp option maxseg size 1-500", when(tcp::MAXSEG.eq(1..=500))),
        ("tcp option maxseg size set 1380", always().set(tcp::MAXSEG, 1380)),
        ("tcp dport set 8080", always().set(tcp::DPORT, 8080)),
        ("udp dport 53 @th,80,16 0x100", when(udp::DPORT.eq(53)).when(payload::at::<u16>(Base::Transport, 10).eq(0x100))),
    ]);
}

#[test]
#[rustfmt::skip]
fn raw_payload_in_other_families() {
    check(&[Family::Arp, Family::Netdev], [
        ("@nh,224,32 7", when(payload::at::<u32>(Base::Network, 28).eq(7))),
        ("@ll,160,8 & 0xf0 != 0", when(payload::at::<u8>(Base::Link, 20).any_of(0xf0))),
        ("@nh,256,64 > 5", when(payload::at::<u64>(Base::Network, 32).gt(5))),
    ]);
}

#[test]
#[rustfmt::skip]
fn meta_ct_and_fib() {
    let names = vec![String::from("lo"), String::from("wg0")];
    check(IP, [
        ("meta mark 0x102", when(meta::MARK.eq(0x102))),
        ("meta mark & 0x4000 != 0", when(meta::MARK.any_of(0x4000))),
        ("meta mark & 0x4000 == 0", when(meta::MARK.none_of(0x4000))),
        ("meta mark 0x100-0x2ff", when(meta::MARK.eq(0x100..=0x2ff))),
        ("meta mark { 1, 0x200 }", when(meta::MARK.eq([1, 0x200]))),
        ("meta mark { 1-5, 0x200-0x300 }", when(meta::MARK.eq([1..=5, 0x200..=0x300]))),
        ("meta length > 1000", when(meta::LENGTH.gt(1000))),
        ("meta skuid 4321 meta skgid != 4322", when(meta::SKUID.eq(4321)).when(meta::SKGID.ne(4322))),
        ("meta cpu 1", when(meta::CPU.eq(1))),
        ("iif 0 oif 1", when(meta::IIF.eq(0)).when(meta::OIF.eq(1))),
        ("iifgroup 7 oifgroup != 8", when(meta::IIFGROUP.eq(7)).when(meta::OIFGROUP.ne(8))),
        ("iifname \"eth0\"", when(meta::IIFNAME.eq("eth0"))),
        ("iifname \"fifteen-letters\"", when(meta::IIFNAME.eq("fifteen-letters"))),
        ("oifname != \"pod-*\"", when(meta::OIFNAME.ne("pod-*"))),
        ("iifname { \"lo\", \"wg0\" }", when(meta::IIFNAME.eq(["lo", "wg0"]))),
        ("iifname { \"eth0\", \"veth*\" }", when(meta::IIFNAME.eq(["veth*", "eth0"]))),
        ("oifname { \"lo\", \"wg0\" }", when(meta::OIFNAME.eq(&names))),
        ("oifname \"wg0\"", when(meta::OIFNAME.eq(&names[1]))),
        ("meta mark set 0x10", always().set(meta::MARK, 0x10)),
        ("meta mark set meta mark | 0x4000", always().set(meta::MARK, meta::MARK.or(0x4000))),
        ("meta mark set meta mark ^ 0x4000", always().set(meta::MARK, meta::MARK.xor(0x4000))),
        ("meta mark set ct mark & 0xff00 | 1", always().set(meta::MARK, ct::MARK.and(0xff00).or(1))),
        ("ct mark set meta mark", always().set(ct::MARK, meta::MARK)),
        ("meta priority set 1:20", always().set(meta::PRIORITY, 0x1_0020)),
        ("meta nftrace set 1", always().set(meta::NFTRACE, 1)),
        ("ct zone set 300", always().set(ct::ZONE, 300)),
        ("ct state new", when(ct::STATE.any_of(CtState::NEW))),
        ("ct state established,related", when(ct::STATE.any_of(CtState::ESTABLISHED | CtState::RELATED))),
        ("ct state != new", when(ct::STATE.ne(CtState::NEW))),
        ("ct state { invalid, untracked }", when(ct::STATE.eq([CtState::INVALID, CtState::UNTRACKED]))),
        ("ct status dnat", when(ct::STATUS.any_of(CtStatus::DNAT))),
        ("ct status & snat == 0", when(ct::STATUS.none_of(CtStatus::SNAT))),
        ("ct bytes > 5000000000", when(ct::BYTES.gt(5_000_000_000))),
        ("ct packets 1-10", when(ct::PACKETS.eq(1..=10))),
        ("ct protocol udp", when(ct::PROTOCOL.eq(Proto::UDP))),
        ("udp sport 53 ct reply proto-src 53", when(udp::SPORT.eq(53)).when(ct::REPLY_PROTO_SRC.eq(53))),
        ("fib daddr type local", when(fib::DADDR_TYPE.eq(AddrType::LOCAL))),
        ("fib saddr type != { broadcast, multicast }", when(fib::SADDR_TYPE.ne([AddrType::BROADCAST, AddrType::MULTICAST]))),
        ("fib saddr . iif oif 0", when(fib::REVERSE_PATH.eq(0))),
        ("fib daddr oif 1", when(fib::DADDR_OIF.eq(1))),
        ("numgen random mod 100 < 25", when(numgen::random(100).lt(25))),
        ("meta mark set numgen inc mod 4", always().set(meta::MARK, numgen::round_robin(4))),
        ("meta mark set symhash mod 8", always().set(meta::MARK, hash::symhash(8))),
    ]);
}

#[test]
#[rustfmt::skip]
fn actions() {
    let other = ChainId::new("other");
    check(IP, [
        ("accept", always().accept()),
        ("drop comment \"all of it; {really}\"", always().drop().comment("all of it; {really}")),
        ("return", always().ret()),
        ("continue", always().verdict(Verdict::Continue)),
        ("jump other", always().jump(&other)),
        ("counter goto other", always().counter().goto(&other)),
        ("counter name seen", always().count_in(&CounterId::new("seen"))),
        ("limit rate 10/second", always().limit(Limit::packets(10, SECOND))),
        ("limit rate over 3/minute burst 9 packets", always().limit(Limit::packets(3, MINUTE).burst(9).over())),
        ("limit rate 2 mbytes/second burst 4 kbytes", always().limit(Limit::bytes(2 << 20, SECOND).burst(4096))),
        ("quota 5 mbytes", always().quota(Quota::until(5 << 20))),
        ("quota over 1000 bytes", always().quota(Quota::over(1000))),
        ("log", always().log(Log::new())),
        ("log prefix \"odd: \" level info", always().log(Log::new().prefix("odd: ").level(LogLevel::Info))),
        ("log group 3", always().log(Log::new().group(3))),
        ("notrack", always().notrack()),
        ("reject", always().reject()),
        ("reject with tcp reset", always().reject_with(Reject::TcpReset)),
        ("tcp dport 113 reject with tcp reset", when(tcp::DPORT.eq(113)).reject_with(Reject::TcpReset)),
        ("ct state vmap { new : jump other, invalid : drop }",
            always().vmap_of(ct::STATE, [(CtState::NEW, Verdict::jump(&other)), (CtState::INVALID, Verdict::Drop)])),
        ("meta l4proto . th dport { tcp . 22, udp . 53 }",
            when((meta::L4PROTO, th::DPORT).one_of([(Proto::TCP, 22), (Proto::UDP, 53)]))),
        ("meta mark set tcp dport map { 22 : 1, 80 : 0x200 }",
            always().set(meta::MARK, tcp::DPORT.map_of(meta::MARK, [(22, 1), (80, 0x200)]))),
        ("udp dport @ports", when(udp::DPORT.in_set(&set("ports")))),
        ("meta mark != @marks", when(meta::MARK.not_in_set(&set("marks")))),
        ("ct mark @mark-ranges", when(ct::MARK.in_set(&set("mark-ranges")))),
        ("oifname @names", when(meta::OIFNAME.in_set(&set("names")))),
        ("masquerade", always().masquerade()),
        ("masquerade fully-random,persistent", always().masquerade_with(NatFlags::FULLY_RANDOM | NatFlags::PERSISTENT)),
        ("udp dport 9 masquerade to :1024-2047", when(udp::DPORT.eq(9)).masquerade_to(1024..=2047)),
        ("redirect", always().redirect()),
        ("tcp dport 80 redirect to :3128", when(tcp::DPORT.eq(80)).redirect_to(3128)),
        ("meta l4proto tcp redirect to : tcp dport map @port-map", always().redirect_to(tcp::DPORT.map(&map("port-map")))),
    ]);
}

#[test]
#[rustfmt::skip]
fn rejections_in_each_family() {
    let prohibited = || always().reject_with(Reject::AdminProhibited);
    check(&[Family::Ip], [("reject with icmp admin-prohibited", prohibited())]);
    check(&[Family::Ip6], [("reject with icmpv6 admin-prohibited", prohibited())]);
    check(&[Family::Inet], [
        ("reject with icmpx admin-prohibited", prohibited()),
        ("reject with icmpx no-route", always().reject_with(Reject::NoRoute)),
        ("reject with icmp host-unreachable", always().reject_with(Reject::Icmp(1))),
        ("reject with icmpv6 policy-fail", always().reject_with(Reject::Icmpv6(5))),
        ("ip6 saddr ::1 reject", when(ip6::SADDR.eq(v6("::1"))).reject()),
        ("meta nfproto ipv6 drop", always().when_version(IpVersion::V6).drop()),
        ("ip ttl 1", always().when_version(IpVersion::V4).when(ip::TTL.eq(1))),
    ]);
}

#[test]
fn keys_of_a_map() {
    let rule = when(ip::DADDR.in_set(&map::<_, u32>("marking").keys()));
    let probe = "table ip t { map m { type mark : mark; }; chain c { meta mark @m; }; }";
    if testkit::kernel_takes(probe, "keys of a map", "cannot test for them") {
        return check(V4, [("ip daddr @marking", rule)]);
    }
    let mut table = surroundings(Family::Ip);
    table[&ChainId::new("other")].push(rule);
    let error = connect().reconcile(&table).unwrap_err();
    assert!(error.to_string().contains("needs Linux 6.5"), "{error}");
}

#[test]
#[rustfmt::skip]
fn ipv4_icmp_lookups_and_nat() {
    let (tcp, target) = (|| when(meta::L4PROTO.eq(Proto::TCP)), v4("10.0.0.1"));
    let backend = |slot| (ip::DADDR, th::DPORT, slot).map::<(Ipv4Addr, u16)>(&map("backends"));
    check(V4, [
        ("icmp type 8", when(icmp::TYPE.eq(8))),
        ("icmp type 3 icmp code 4", when(icmp::TYPE.eq(3)).when(icmp::CODE.eq(4))),
        ("ip saddr @hosts", when(ip::SADDR.in_set(&set("hosts")))),
        ("ip saddr & 255.255.255.0 != @hosts", when(ip::SADDR.and(v4("255.255.255.0")).not_in_set(&set("hosts")))),
        ("ip daddr . meta l4proto . th dport @services", when((ip::DADDR, meta::L4PROTO, th::DPORT).in_set(&set("services")))),
        ("ip daddr & 0.0.0.0 . meta l4proto . th dport @services",
            when((ip::DADDR.and(Ipv4Addr::UNSPECIFIED), meta::L4PROTO, th::DPORT).in_set(&set("services")))),
        ("meta l4proto tcp ct original ip daddr . ct original proto-dst . ct original ip saddr != @guarded",
            tcp().when((ct::ORIGINAL_IP_DADDR, ct::ORIGINAL_PROTO_DST, ct::ORIGINAL_IP_SADDR).not_in_set(&set("guarded")))),
        ("meta l4proto tcp ip daddr . ct original proto-dst . ip saddr @guarded",
            tcp().when((ip::DADDR, ct::ORIGINAL_PROTO_DST, ip::SADDR).in_set(&set("guarded")))),
        ("meta mark . ip saddr @marked", when((meta::MARK, ip::SADDR).in_set(&set("marked")))),
        ("ct reply ip saddr 10.0.0.0/9", when(ct::REPLY_IP_SADDR.eq(net("10.0.0.0/9")))),
        ("ip daddr . tcp dport vmap @dispatch", always().vmap((ip::DADDR, tcp::DPORT), &map("dispatch"))),
        ("meta mark set ip saddr map @marking", always().set(meta::MARK, ip::SADDR.map(&map("marking")))),
        ("add @recent { ip saddr }", always().add_to(&set("recent"), ip::SADDR)),
        ("update @recent { ip daddr }", always().update(&set("recent"), ip::DADDR)),
        ("update @recent { ip saddr timeout 1h }", always().update_for(&set("recent"), ip::SADDR, HOUR)),
        ("delete @recent { ip saddr }", always().delete_from(&set("recent"), ip::SADDR)),
        ("update @recent { ip saddr limit rate over 5/second } drop",
            always().limit_each(&set("recent"), ip::SADDR, Limit::packets(5, SECOND).over()).drop()),
        ("update @last-mark { ip saddr : ct mark }", always().update_map(&map("last-mark"), ip::SADDR, ct::MARK)),
        ("dnat ip to 10.0.0.1", always().dnat(target)),
        ("meta l4proto tcp dnat ip to 10.0.0.1:80", tcp().dnat(SocketAddr::from((target, 80)))),
        ("meta l4proto tcp dnat ip to 10.0.0.1:80-89", tcp().dnat((target, 80..=89))),
        ("dnat ip to 10.0.0.1-10.0.0.5 persistent", always().dnat_with(target..=v4("10.0.0.5"), NatFlags::PERSISTENT)),
        ("snat ip to 10.0.0.0/28", always().snat(net("10.0.0.0/28"))),
        ("meta l4proto tcp snat ip to 10.0.0.1-10.0.0.2:1024-65535 random",
            tcp().snat_with((target..=v4("10.0.0.2"), 1024..=65535), NatFlags::RANDOM)),
        ("dnat ip to ip daddr map @aliases", always().dnat(ip::DADDR.map::<Ipv4Addr>(&map("aliases")))),
        ("meta l4proto tcp dnat ip to 10.0.0.1 : tcp dport map @port-map",
            always().dnat((target, tcp::DPORT.map::<u16>(&map("port-map"))))),
        ("dnat ip to ip daddr . tcp dport . numgen random mod 8 map @backends", tcp().dnat(backend(numgen::random(8)))),
        ("dnat ip to ip daddr . tcp dport . jhash ip saddr . tcp sport mod 64 seed 0x1 map @backends",
            tcp().dnat(backend(hash::jhash((ip::SADDR, th::SPORT), 64, 1)))),
        ("dnat ip to numgen inc mod 2 map { 0 : 10.0.0.1, 1 : 10.0.0.2 }",
            always().dnat(numgen::round_robin(2).map_of(ip::DADDR, [(0, target), (1, v4("10.0.0.2"))]))),
    ]);
}

#[test]
#[rustfmt::skip]
fn ipv6_icmp_lookups_and_nat() {
    let (tcp, v) = (|| when(meta::L4PROTO.eq(Proto::TCP)), IpVersion::V6);
    let slot = hash::jhash((v.saddr(), th::SPORT), 1024, 7);
    check(V6, [
        ("icmpv6 type { 133, 134, 135, 136 }", when(icmpv6::TYPE.eq([133, 134, 135, 136]))),
        ("icmpv6 type 1 icmpv6 code 3", when(icmpv6::TYPE.eq(1)).when(icmpv6::CODE.eq(3))),
        ("ct original ip6 saddr @hosts6", when(v.original_saddr().in_set(&set("hosts6")))),
        ("ip6 daddr & :: . meta l4proto . th dport @services6",
            when((v.daddr().and(v.unspecified()), meta::L4PROTO, th::DPORT).in_set(&set("services6")))),
        ("update @sticky { ip6 saddr . numgen inc mod 1 offset 9 timeout 1m }",
            always().update_for(&set("sticky"), (v.saddr(), numgen::constant(9)), MINUTE)),
        ("snat ip6 to fd00::1", always().snat(any("fd00::1"))),
        ("meta l4proto tcp dnat ip6 to [fd00::1]:80", tcp().dnat(parse::<SocketAddr>("[fd00::1]:80"))),
        ("meta l4proto tcp dnat ip6 to [fd00::1]-[fd00::3]:80-81", tcp().dnat((v6("fd00::1")..=v6("fd00::3"), 80..=81))),
        ("dnat ip6 to ip6 daddr . tcp dport . jhash ip6 saddr . tcp sport mod 1024 seed 0x7 map @backends6",
            tcp().dnat((v.daddr(), th::DPORT, slot).map::<(std::net::IpAddr, u16)>(&map("backends6")))),
    ]);
}
