//! The program against a plain statement of its rules, on generated and mangled frames. `FRAMES` and `SEED`
//! set how many and which.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use fastrand::Rng;
use nftsvc::IpNet;
use testkit::cgroup;
use testkit::lan::{self, ROUTER_MAC};

use super::flood::setting;
use super::frames::{ACK, Packet, TCP, UDP};
use super::rig::*;

const ALLOWED: [&str; 2] = ["128.0.0.0/1", "2001::/17"];

struct Ip<'a> {
    from: IpAddr,
    to: IpAddr,
    protocol: u8,
    id: u32,
    is_later: bool,
    has_more: bool,
    payload: &'a [u8],
}

fn word(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u16::from_be_bytes([*bytes.get(at)?, *bytes.get(at + 1)?]).into())
}

fn address<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..at + N)?.try_into().ok()
}

/// A packet that an error quotes may be cut short.
fn read(bytes: &[u8], version: u8, is_quoted: bool) -> Option<Ip<'_>> {
    (bytes.first()? >> 4 == version).then_some(())?;
    let (header, length) = match version {
        4 => (usize::from(bytes[0] & 15) * 4, word(bytes, 2)?),
        _ => (40, 40 + word(bytes, 4)?),
    };
    (header >= 20 && header <= length).then_some(())?;
    let payload = bytes.get(header..if is_quoted { bytes.len() } else { length })?;
    if version == 4 {
        return Some(Ip {
            from: address::<4>(bytes, 12)?.into(),
            to: address::<4>(bytes, 16)?.into(),
            protocol: bytes[9],
            id: word(bytes, 4)? as u32,
            is_later: word(bytes, 6)? & 0x1fff != 0,
            has_more: bytes[6] & 0x20 != 0,
            payload,
        });
    }
    let mut ip = Ip {
        from: address::<16>(bytes, 8)?.into(),
        to: address::<16>(bytes, 24)?.into(),
        protocol: bytes[6],
        id: 0,
        is_later: false,
        has_more: false,
        payload,
    };
    for _ in 0..3 {
        let skipped = match ip.protocol {
            _ if ip.is_later => break,
            0 | 60 => 8 + 8 * usize::from(*ip.payload.get(1)?),
            44 => {
                ip.id = u32::from_be_bytes(address(ip.payload, 4)?);
                (ip.is_later, ip.has_more) = (word(ip.payload, 2)? > 7, ip.payload[3] & 1 != 0);
                8
            }
            _ => break,
        };
        (ip.protocol, ip.payload) = (ip.payload[0], ip.payload.get(skipped..)?);
    }
    (payload.len() - ip.payload.len() <= length - 40).then_some(ip)
}

/// The protocol, the client and the frontend.
fn flow_of(ip: &Ip, version: u8) -> Option<(u8, SocketAddr, SocketAddr)> {
    let ends = |ip: &Ip| {
        let end = |address, at| Some(SocketAddr::new(address, word(ip.payload, at)? as u16));
        Some((end(ip.from, 0)?, end(ip.to, 2)?))
    };
    match (version, ip.protocol, ip.payload) {
        (_, TCP, payload) if payload.len() < 20 => None,
        (_, _, payload) if payload.len() < 8 => None,
        (_, TCP | UDP, _) => ends(ip).map(|(client, frontend)| (ip.protocol, client, frontend)),
        (4, 1, [3 | 11 | 12, ..]) | (6, 58, [1..=4, ..]) => {
            let reply = read(&ip.payload[8..], version, true)?;
            let (frontend, client) =
                ends(&reply).filter(|_| !reply.is_later && reply.from == ip.to)?;
            Some((reply.protocol, client, frontend))
        }
        _ => None,
    }
}

struct Rules {
    /// Another node, which says where the plainest packet of a flow goes.
    witness: Program,
    datagrams: HashMap<(IpAddr, IpAddr, u32, Option<u8>), u8>,
}

impl Rules {
    /// The node to which node 1 hands a frame.
    fn node(&mut self, frame: &[u8]) -> Option<u8> {
        let is_for_us = frame[..6] == lan::mac(1) && frame[6..9] != *b"nft";
        let version = match word(frame, 12).filter(|_| is_for_us)? {
            0x0800 => 4,
            0x86dd => 6,
            _ => return None,
        };
        let ip = read(&frame[14..], version, false)?;
        let datagram = (ip.from, ip.to, ip.id, (version == 4).then_some(ip.protocol));
        let node = match ip.is_later {
            true => self
                .datagrams
                .get(&datagram)
                .copied()
                .filter(|_| is_allowed(ip.from)),
            false => flow_of(&ip, version).and_then(|(protocol, client, frontend)| {
                let is_served =
                    [web(0), web(1)].contains(&frontend) && [TCP, UDP].contains(&protocol);
                let plain = Packet::transport(protocol, client, frontend, ACK);
                (is_served && is_allowed(client.ip())).then(|| self.witness.node_of(&plain))
            }),
        };
        if ip.has_more && !ip.is_later {
            self.datagrams.remove(&datagram);
            self.datagrams.extend(node.map(|node| (datagram, node)));
        }
        // Nothing goes back to where it came from.
        node.filter(|&node| frame[6..12] != lan::mac(node))
    }
}

fn is_allowed(ip: IpAddr) -> bool {
    ALLOWED
        .iter()
        .any(|it| it.parse::<IpNet>().unwrap().contains(&ip))
}

/// The packets of one datagram, or now and then of two with one id.
fn generate(random: &mut Rng) -> Vec<Packet> {
    let version = random.usize(..2);
    let stranger = |random: &mut Rng| match version {
        0 => IpAddr::from(random.u32(1 << 30..).to_be_bytes()),
        _ => (0x2001 << 112 | random.u128(..3 << 110))
            .to_be_bytes()
            .into(),
    };
    let client = SocketAddr::new(stranger(random), random.u16(..));
    let mut frontend = web(version);
    match random.u8(..20) {
        0 => frontend.set_port(81),
        1 => frontend.set_ip(stranger(random)),
        2 if version == 1 => frontend.set_ip("::ffff:192.0.2.1".parse().unwrap()),
        _ => {}
    }
    let protocol = [TCP, TCP, TCP, UDP, UDP, 132][random.usize(..6)];
    let options = |random: &mut Rng| random.usize(..16).saturating_sub(10);
    let mut packet = Packet::transport(protocol, client, frontend, random.u8(..));
    if random.u8(..4) == 0 {
        let mut reply = Packet::transport(protocol, frontend, client, ACK);
        reply.options = options(random);
        reply.fragment = (random.u8(..4) == 0).then(|| (random.u16(..), random.u16(..2), true));
        packet = reply.too_big(stranger(random));
        packet.payload.truncate(random.usize(20..160));
    }
    packet.options = options(random);
    packet
        .payload
        .extend((0..random.usize(..9)).map(|_| random.u8(..)));
    if random.u8(..3) > 0 {
        return vec![packet];
    }
    let (id, mut later, mut other) = (random.u16(..), packet.clone(), packet.clone());
    packet.fragment = Some((id, 0, true));
    later.fragment = Some((id, random.u16(1..8000), random.bool()));
    later.payload.truncate(random.usize(..30));
    (other.fragment, other.payload[3]) = (packet.fragment, 81);
    match random.u8(..6) {
        0 => vec![later, packet],
        1 => vec![packet, other, later],
        _ => vec![packet, later.clone(), later],
    }
}

fn mangle(frame: &mut Vec<u8>, random: &mut Rng) {
    let at = random.usize(..frame.len());
    match random.u8(..12) {
        0 | 1 => frame.truncate(at.max(14)),
        2 => drop(frame.splice(12..12, [0x81, 0, 0, 7])),
        3 => frame.extend((0..random.usize(..40)).map(|_| random.u8(..))),
        4 => frame[6..9].copy_from_slice(b"nft"),
        5 => frame[6..12].copy_from_slice(&lan::mac(2)),
        6..9 => frame[at] ^= 1 << random.u8(..8),
        _ => frame[at] = [0, 1, 6, 17, 44, 58, 60, 0x45, 255, random.u8(..)][random.usize(..10)],
    }
}

#[test]
fn the_program_agrees_with_a_plain_statement_of_its_rules() {
    cgroup::test(|_| {
        let mut web = Web::with(&[1, 2, 1, 1]);
        web.sources = Some(ALLOWED.into());
        let cluster = Cluster::serving(4, false, &web);
        let (program, witness) = (cluster.program(1), cluster.program(4));
        let mut rules = Rules {
            witness,
            datagrams: HashMap::new(),
        };
        let mut random = Rng::with_seed(setting("SEED", 1));
        // By whether the frame was mangled, and whether it left.
        let mut tally = [[0; 2]; 2];
        while tally.as_flattened().iter().sum::<u64>() < setting("FRAMES", 30_000) {
            rules.datagrams.clear();
            for packet in generate(&mut random) {
                let mut frame = packet.frame(ROUTER_MAC, lan::mac(1));
                let damage = random.usize(..6).saturating_sub(2);
                (0..damage).for_each(|_| mangle(&mut frame, &mut random));
                let expected = rules.node(&frame).unwrap_or(1);
                assert_eq!(program.take(&frame), expected, "{packet:?} as {frame:02x?}");
                tally[usize::from(damage > 0)][usize::from(expected != 1)] += 1;
            }
        }
        let all: u64 = tally.as_flattened().iter().sum();
        assert!(
            tally.as_flattened().iter().all(|&it| it > all / 50),
            "{tally:?}"
        );
        println!("[intact, mangled] by [passed, forwarded]: {tally:?}");
    });
}
