//! A bridge for containers or virtual machines: no guest can pose as another, and TCP is told how
//! large a segment fits the way out.
//!
//! `cargo run --example bridge`. It needs the program `ip`. With `-- --here` it adds the tables
//! `bridge guests` and `inet guests`, for a bridge `br0` with ports named `guest*`.

mod stage;

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};

use nftwire::prelude::*;
use nftwire::{Base, IfName};
use socket2::{Protocol, SockRef, Type};
use stage::{Result, Stage};
use testkit::Namespace;
use testkit::net::{bind, listen};

struct Guest {
    port: String,
    mac: MacAddr,
    v4: Ipv4Addr,
    v6: Ipv6Addr,
}

impl Guest {
    fn new(number: u8) -> Self {
        Self {
            port: format!("guest{number}"),
            mac: MacAddr::new([2, 0, 0, 0, 0, number]),
            v4: Ipv4Addr::new(10, 88, 0, number),
            v6: Ipv6Addr::new(0xfd00, 0x88, 0, 0, 0, 0, 0, number.into()),
        }
    }

    /// The address that IPv6 derives from the MAC address.
    fn link_local(&self) -> Ipv6Addr {
        let [a, b, c, d, e, f] = self.mac.octets();
        Ipv6Addr::from([
            0xfe,
            0x80,
            0,
            0,
            0,
            0,
            0,
            0,
            a ^ 2,
            b,
            c,
            0xff,
            0xfe,
            d,
            e,
            f,
        ])
    }
}

/// Lets a port send only with its guest's addresses. Each guest is a few elements, and no rule.
fn anti_spoofing(guests: &[Guest]) -> Table {
    let mut table = Table::new(Family::Bridge, "guests");
    let macs = table.add_set(Set::new("macs", (meta::IIFNAME, ether::SADDR)));
    let v4 = table.add_set(Set::new("v4", (meta::IIFNAME, ip::SADDR)));
    let v6 = table.add_set(Set::new("v6", (meta::IIFNAME, ip6::SADDR)));
    // To `nft`, an address at a raw offset is a number, which needs a set of its own.
    let target = payload::ipv6_at(Base::Transport, 8);
    let targets = table.add_set(Set::new("targets", (meta::IIFNAME, &target)));
    for guest in guests {
        let port = IfName::from(&*guest.port);
        table[&macs].insert((port, guest.mac));
        // A guest has no source address while it asks for one, or checks that its own is free.
        table[&v4].extend([(port, guest.v4), (port, Ipv4Addr::UNSPECIFIED)]);
        table[&v6].insert((port, Ipv6Addr::UNSPECIFIED));
        for address in [guest.v6, guest.link_local()] {
            table[&v6].insert((port, address));
            table[&targets].insert((port, address));
        }
    }

    let when = |condition| Rule::new().when(condition);
    let check = table.add_chain(Chain::new("check"));
    table[&check].extend([
        when((meta::IIFNAME, ether::SADDR).not_in_set(&macs)).drop(),
        when(ether::TYPE.ne([ether::IP, ether::IP6, ether::ARP]))
            .drop()
            .comment("tagged frames too"),
        when((meta::IIFNAME, arp::SADDR_ETHER).not_in_set(&macs)).drop(),
        when((meta::IIFNAME, arp::SADDR_IP).not_in_set(&v4)).drop(),
        when((meta::IIFNAME, ip::SADDR).not_in_set(&v4)).drop(),
        when((meta::IIFNAME, ip6::SADDR).not_in_set(&v6)).drop(),
        when(icmpv6::TYPE.eq(icmpv6::ND_NEIGHBOR_ADVERT))
            .when((meta::IIFNAME, &target).not_in_set(&targets))
            .drop(),
        when(icmpv6::TYPE.eq([icmpv6::ND_ROUTER_ADVERT, icmpv6::ND_REDIRECT]))
            .drop()
            .comment("no guest is a router"),
        when(udp::SPORT.eq([67, 547]))
            .drop()
            .comment("nor a DHCP server"),
    ]);
    let ports = table.add_chain(Chain::filter("ports", Hook::Prerouting, Priority::RAW));
    table[&ports].push(when(meta::IIFNAME.eq("guest*")).jump(&check));
    table
}

fn way_out() -> Table {
    let mut table = Table::new(Family::Inet, "guests");
    let clamp = table.add_chain(Chain::filter("clamp", Hook::Forward, Priority::MANGLE));
    let syn = Rule::new().when(
        tcp::FLAGS
            .and(TcpFlags::SYN | TcpFlags::RST)
            .eq(TcpFlags::SYN),
    );
    table[&clamp].push(syn.set(tcp::MAXSEG, rt::MTU));
    let nat = table.add_chain(Chain::nat("nat", Hook::Postrouting, Priority::SRCNAT));
    table[&nat].push(
        Rule::new()
            .when(meta::IIFNAME.eq("br0"))
            .when(meta::OIFNAME.ne("br0"))
            .masquerade(),
    );
    table
}

fn ip(commands: &str) -> Result<String> {
    Ok(testkit::try_run("ip", &["-batch", "-"], commands)?)
}

/// Makes the bridge, with one guest in a namespace of its own.
fn plug_in(Guest { port, mac, v4, v6 }: &Guest) -> Result<Namespace> {
    let home = Namespace::create();
    testkit::sysctl("ipv6/conf/default/accept_dad", "0");
    home.run(|| testkit::sysctl("ipv6/conf/default/accept_dad", "0"));
    ip(&format!(
        "link set eth0 mtu 1400
        link add br0 up type bridge mcast_snooping 0
        link add {port} up master br0 type veth peer name eth0 address {mac} netns {}
        address add 10.88.0.1/24 dev br0
        address add fd00:88::1/64 dev br0",
        home.path()
    ))?;
    home.run(|| {
        ip(&format!(
            "link set eth0 up
            address add {v4}/24 dev eth0
            address add {v6}/64 dev eth0
            route add default via 10.88.0.1"
        ))
    })?;
    Ok(home)
}

/// Has the guest behave, and then try each forgery.
fn demonstrate(stage: &Stage, guest: &Guest, victim: &Guest) -> Result {
    let home = plug_in(guest)?;
    let report = |what: &str, arrived: bool| {
        println!("  {what}: {}", if arrived { "arrived" } else { "dropped" })
    };

    let server = stage.network().outside.run(|| listen(80));
    let _client = home.run(|| TcpStream::connect("203.0.113.7:80"))?;
    let segment = SockRef::from(&server.accept()?.0).tcp_mss()?;
    println!("A link of 1,400 bytes lies ahead, so the server sends segments of {segment}.");

    let host = UdpSocket::bind("[::]:7")?;
    host.set_nonblocking(true)?;
    let (gateway, gateway6): (IpAddr, IpAddr) = ("10.88.0.1".parse()?, "fd00:88::1".parse()?);
    let send = |from: IpAddr| -> Result<bool> {
        let to = SocketAddr::new(if from.is_ipv4() { gateway } else { gateway6 }, 7);
        let socket = home.run(|| bind((from, 0).into(), Type::DGRAM, None))?;
        stage
            .network()
            .settle(|| socket.send_to(b"x", &to.into()))?;
        Ok(host.recv(&mut [0]).is_ok())
    };
    for (own, other) in [
        (guest.v4.into(), victim.v4.into()),
        (guest.v6.into(), victim.v6.into()),
    ] {
        report("from its own address", send(own)?);
        report("from another's address", send(other)?);
    }

    let icmpv6 = |address: IpAddr| bind((address, 0).into(), Type::RAW, Some(Protocol::ICMPV6));
    let (mut heard, speaker) = (icmpv6(gateway6)?, home.run(|| icmpv6(guest.v6.into()))?);
    heard.set_nonblocking(true)?;
    for (what, target) in [
        ("its own address", guest.v6),
        ("another's address", victim.v6),
    ] {
        let advert = [
            &[icmpv6::ND_NEIGHBOR_ADVERT, 0, 0, 0, 0, 0, 0, 0][..],
            &target.octets(),
        ]
        .concat();
        stage
            .network()
            .settle(|| speaker.send_to(&advert, &SocketAddr::new(gateway6, 0).into()))?;
        report(
            &format!("a neighbour advertisement for {what}"),
            heard.read(&mut [0; 64]).is_ok(),
        );
    }

    // With no neighbour known, the guest first asks by ARP, and gives the victim's address as its own.
    home.run(|| {
        ip(&format!(
            "address add {}/24 dev eth0\nneighbour flush all",
            victim.v4
        ))
    })?;
    send(victim.v4.into())?;
    report(
        "ARP with another's address",
        !ip(&format!("neighbour show {}", victim.v4))?.is_empty(),
    );

    home.run(|| {
        ip(&format!(
            "link set eth0 address {}\nneighbour replace 10.88.0.1 dev eth0 lladdr {}",
            victim.mac,
            MacAddr::BROADCAST
        ))
    })?;
    report("from another's MAC address", send(guest.v4.into())?);
    Ok(())
}

fn main() -> std::process::ExitCode {
    stage::run(|stage| {
        let (guests, mut connection) = ([2, 3].map(Guest::new), Connection::open()?);
        for table in [anti_spoofing(&guests), way_out()] {
            connection.reconcile(&table)?;
            println!("{table}");
        }
        stage.map_or(Ok(()), |stage| demonstrate(&stage, &guests[0], &guests[1]))
    })
}
