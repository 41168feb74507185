//! A VPN's kill switch with split tunnelling: nothing leaves outside the tunnel, except the tunnel
//! itself, the local network, and the programs of chosen cgroups.
//!
//! `cargo run --example kill_switch`. With `-- --here` it really cuts the machine off from all but
//! `wg0` and 192.168.1.0/24, until `nft delete table inet vpn`.

mod stage;

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nftwire::Match;
use nftwire::prelude::*;
use stage::Result;
use testkit::net::Transport::{Tcp, Udp};

/// Marks what goes around the tunnel. A VPN adds `ip rule fwmark 0x5350 lookup main` to route it so.
const AROUND: u32 = 0x5350;

/// Holds for the sockets of a cgroup, and of those below it.
fn inside(cgroup: &Path) -> Result<Match> {
    let is_cgroup = |path: &&Path| path.join("cgroup.controllers").exists();
    let level = cgroup.ancestors().skip(1).take_while(is_cgroup).count();
    Ok(socket::cgroup(level.try_into()?).eq(cgroup.metadata()?.ino()))
}

fn kill_switch(
    tunnel: &str,
    server: SocketAddr,
    local: IpNet,
    excluded: &[PathBuf],
) -> Result<Table> {
    let mut table = Table::new(Family::Inet, "vpn");
    let when = |condition| Rule::new().when(condition);
    let around = || when(ct::MARK.eq(AROUND));

    // A route chain has a packet routed again when its mark changes.
    let split = table.add_chain(Chain::route("split", Priority::MANGLE));
    for cgroup in excluded {
        table[&split].push(when(inside(cgroup)?).set(ct::MARK, AROUND));
    }
    table[&split].push(around().set(meta::MARK, AROUND));
    // Such a packet still has the tunnel's address as its source.
    let nat = table.add_chain(Chain::nat("nat", Hook::Postrouting, Priority::SRCNAT));
    table[&nat].push(around().when(meta::OIFNAME.ne(["lo", tunnel])).masquerade());

    let neighbours = when(icmpv6::TYPE.eq(icmpv6::ND_ROUTER_SOLICIT..=icmpv6::ND_NEIGHBOR_ADVERT))
        .when(ip6::HOPLIMIT.eq(255))
        .accept();
    let (server_version, local_version) = (IpVersion::of(server.ip()), IpVersion::of(local.addr()));
    let output = table
        .add_chain(Chain::filter("output", Hook::Output, Priority::FILTER).policy(Policy::Drop));
    table[&output].extend([
        when(meta::OIFNAME.eq(["lo", tunnel])).accept(),
        around().accept(),
        when(server_version.daddr().eq(server.ip()))
            .when(udp::DPORT.eq(server.port()))
            .accept(),
        when(meta::L4PROTO.eq([Proto::TCP, Proto::UDP]))
            .when(th::DPORT.eq(53))
            .drop()
            .comment("names leak too"),
        when(local_version.daddr().eq(local)).accept(),
        when(meta::NFPROTO.eq(IpVersion::V4))
            .when(udp::SPORT.eq(68))
            .when(udp::DPORT.eq(67))
            .accept()
            .comment("DHCP"),
        neighbours.clone(),
    ]);
    let input =
        table.add_chain(Chain::filter("input", Hook::Input, Priority::FILTER).policy(Policy::Drop));
    table[&input].extend([
        when(meta::IIFNAME.eq("lo")).accept(),
        when(ct::STATE.any_of(CtState::ESTABLISHED | CtState::RELATED)).accept(),
        when(fib::saddr().mark().iif().exists().eq(false))
            .drop()
            .comment("forged sources"),
        when(local_version.saddr().eq(local)).accept(),
        neighbours,
    ]);
    Ok(table)
}

fn own_cgroup() -> Result<PathBuf> {
    let mounts = std::fs::read_to_string("/proc/self/mounts")?;
    let mount = mounts
        .lines()
        .find(|line| line.split(' ').nth(2) == Some("cgroup2"));
    let root = mount
        .and_then(|line| line.split(' ').nth(1))
        .ok_or("cgroup v2 is not mounted")?;
    let cgroups = std::fs::read_to_string("/proc/self/cgroup")?;
    let own = cgroups.lines().find_map(|line| line.strip_prefix("0::/"));
    Ok(Path::new(root).join(own.ok_or("this process is in no cgroup")?))
}

fn main() -> std::process::ExitCode {
    stage::run(|stage| {
        // On the stage, the link to the containers stands in for the tunnel.
        let tunnel = if stage.is_some() { "pods0" } else { "wg0" };
        let (server, local) = ("198.51.100.1:51820".parse()?, "192.168.1.0/24".parse()?);
        let mut connection = Connection::open()?;
        let table = kill_switch(tunnel, server, local, &[])?;
        connection.reconcile(&table)?;
        println!("{table}");
        let Some(stage) = stage else { return Ok(()) };

        stage.send(Tcp, "10.244.0.1", "10.244.7.7:443");
        stage.send(Udp, "192.168.1.10", "198.51.100.1:51820");
        stage.send(Tcp, "192.168.1.10", "192.168.1.20:631");
        stage.send(Tcp, "192.168.1.10", "192.168.1.1:53");
        stage.send(Tcp, "192.168.1.10", "203.0.113.7:443");
        stage.send(Tcp, "fd00:1::10", "[2001:db8::7]:443");
        stage.send(Tcp, "203.0.113.7", "192.168.1.10:22");

        let cgroup = own_cgroup()?;
        println!(
            "\nThe programs in {} now go around the tunnel.",
            cgroup.display()
        );
        connection.reconcile(&kill_switch(tunnel, server, local, &[cgroup])?)?;
        stage.send(Tcp, "10.244.0.1", "203.0.113.7:443");
        stage.send(Tcp, "fd00:1::10", "[2001:db8::7]:443");
        Ok(())
    })
}
