//! Reads a table of iptables-legacy, whose structures are in `linux/netfilter_ipv4/ip_tables.h` and
//! its IPv6 counterpart.

use std::collections::HashMap;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use nftsvc::nftwire::ChainId;
use nftsvc::nftwire::prelude::*;

use super::xtables::{Translation, half, interface, network, text, word};

/// The options of `getsockopt` that read a table, which are the same for both versions.
const GET_INFO: libc::c_int = 64;
const GET_ENTRIES: libc::c_int = 65;
/// `struct ipt_getinfo` has the name, the hooks, where each starts and ends, and the size of the rules.
const INFO_BYTES: usize = 84;
/// Also that of the head of a match or a target: its size, its name and its revision.
const NAME_BYTES: usize = 32;
/// `struct ipt_get_entries` has the name and that size, and then the rules, aligned.
const ENTRIES_HEAD_BYTES: usize = (NAME_BYTES + 4).next_multiple_of(align_of::<u64>());
const HOOKS: [(&str, Hook, Priority); 5] = [
    ("PREROUTING", Hook::Prerouting, Priority::DSTNAT),
    ("INPUT", Hook::Input, Priority::SRCNAT),
    ("FORWARD", Hook::Forward, Priority::FILTER),
    ("OUTPUT", Hook::Output, Priority::DSTNAT),
    ("POSTROUTING", Hook::Postrouting, Priority::SRCNAT),
];
const DROP: i32 = -1;
const ACCEPT: i32 = -2;

/// To ask the kernel for a table that is not there would make it.
pub fn exists(version: IpVersion, name: &str) -> bool {
    let file = match version {
        IpVersion::V4 => "/proc/thread-self/net/ip_tables_names",
        IpVersion::V6 => "/proc/thread-self/net/ip6_tables_names",
    };
    let names = std::fs::read_to_string(file).unwrap_or_default();
    names.lines().any(|line| line == name)
}

pub fn read(version: IpVersion, name: &str) -> Option<Table> {
    exists(version, name).then_some(())?;
    let socket = UdpSocket::bind((version.unspecified(), 0)).ok()?;
    let level = match version {
        IpVersion::V4 => libc::SOL_IP,
        IpVersion::V6 => libc::SOL_IPV6,
    };
    let ask = |option, mut buffer: Vec<u8>| {
        buffer[..name.len()].copy_from_slice(name.as_bytes());
        let mut length = libc::socklen_t::try_from(buffer.len()).ok()?;
        let (fd, value) = (socket.as_raw_fd(), buffer.as_mut_ptr().cast());
        #[expect(unsafe_code, reason = "no safe wrapper has such options")]
        // SAFETY: the kernel touches at most `length` bytes of the buffer, which has as many.
        let status = unsafe { libc::getsockopt(fd, level, option, value, &mut length) };
        (status == 0).then_some(buffer)
    };
    let info = ask(GET_INFO, vec![0; INFO_BYTES])?;
    let size = word(&info, INFO_BYTES - 4)?;
    let mut entries = vec![0; ENTRIES_HEAD_BYTES + size as usize];
    entries[NAME_BYTES..][..4].copy_from_slice(&size.to_ne_bytes());
    let entries = ask(GET_ENTRIES, entries)?;
    parse(version, name, &info, &entries[ENTRIES_HEAD_BYTES..])
}

fn parse(version: IpVersion, name: &str, info: &[u8], bytes: &[u8]) -> Option<Table> {
    // Chains by the offset of their first rule, which is what a jump names.
    let (mut starts, mut policies) = (HashMap::new(), Vec::new());
    let mut table = Table::new(version.family(), name);
    for (index, (chain, hook, priority)) in HOOKS.into_iter().enumerate() {
        if word(info, NAME_BYTES)? & (1 << index) != 0 {
            let offset = |list: usize| Some(word(info, list + 4 * index)? as usize);
            let end = offset(56)?;
            let chain = match (name, Entry::at(version, bytes, end)?.verdict()) {
                ("nat", _) => Chain::nat(chain, hook, priority),
                (_, Some(DROP)) => Chain::filter(chain, hook, 0).policy(Policy::Drop),
                _ => Chain::filter(chain, hook, 0),
            };
            starts.insert(offset(36)?, table.add_chain(chain));
            policies.push(end);
        }
    }
    let (mut rules, mut at) = (Vec::new(), 0);
    while at < bytes.len() {
        let entry = Entry::at(version, bytes, at)?;
        let next = at + entry.length;
        match extension(entry.target)? {
            // The head of a chain, or else the end of the table.
            (target, _, chain) if target == "ERROR" && next < bytes.len() => {
                starts.insert(next, table.add_chain(Chain::new(text(chain))));
            }
            (target, ..) if target == "ERROR" => {}
            _ => rules.push((at, entry)),
        }
        at = next;
    }
    let mut chain = None;
    for (at, entry) in rules {
        chain = starts.get(&at).or(chain);
        if !policies.contains(&at) {
            (table.get_mut(chain?)?).push(entry.rule(version, &starts)?);
        }
    }
    Some(table)
}

struct Entry<'a> {
    /// Two addresses and their masks, two interfaces and their masks, the protocol and flags.
    head: &'a [u8],
    matches: &'a [u8],
    target: &'a [u8],
    length: usize,
}

impl<'a> Entry<'a> {
    fn at(version: IpVersion, bytes: &'a [u8], at: usize) -> Option<Self> {
        let (head, rest): (usize, _) = match version {
            IpVersion::V4 => (84, bytes.get(at..)?),
            IpVersion::V6 => (136, bytes.get(at..)?),
        };
        let (target, length) = (half(rest, head + 4)?.into(), half(rest, head + 6)?.into());
        let counters = (head + 12).next_multiple_of(align_of::<u64>());
        Some(Self {
            head: rest.get(..head)?,
            matches: rest.get(counters + 16..target)?,
            target: rest.get(target..length)?,
            length,
        })
    }

    fn verdict(&self) -> Option<i32> {
        let (name, _, data) = extension(self.target)?;
        name.is_empty().then_some(word(data, 0)? as i32)
    }

    fn rule(&self, version: IpVersion, starts: &HashMap<usize, ChainId>) -> Option<Rule> {
        let width = if version == IpVersion::V4 { 4 } else { 16 };
        let (addresses, rest) = self.head.split_at(4 * width);
        let (is_goto, is_special, inverted) = match version {
            IpVersion::V4 => (rest[66] & 2 != 0, rest[66] & 1 != 0, rest[67]),
            IpVersion::V6 => (rest[67] & 4 != 0, rest[67] & 2 != 0, rest[68]),
        };
        let mut rule = Translation::default();
        for (index, field) in [version.saddr(), version.daddr()].into_iter().enumerate() {
            let part = |index| &addresses[index * width..][..width];
            let network = network(version, part(index), part(index + 2));
            rule.when(network.map(|it| field.eq(it)), inverted & (8 << index) != 0);
        }
        for (index, field) in [meta::IIFNAME, meta::OIFNAME].into_iter().enumerate() {
            let mask = rest[32 + 16 * index..][..16].iter();
            if let length @ 1.. = mask.filter(|&&byte| byte != 0).count() {
                let name = interface(&rest[16 * index..][..length]);
                rule.when(Some(field.eq(name)), inverted & (1 << index) != 0);
            }
        }
        if let protocol @ 1.. = half(rest, 64)? as u8 {
            let condition = meta::L4PROTO.eq(Proto::from(protocol));
            rule.when(Some(condition), inverted & 0x40 != 0);
        }
        if is_special {
            rule.when(None, false);
        }
        let mut matches = self.matches;
        while let Some(size) = half(matches, 0) {
            let (one, more) = matches.split_at_checked(size.into())?;
            let (name, revision, data) = extension(one)?;
            rule.extension(&name, revision, data);
            matches = more;
        }
        let Some(verdict) = self.verdict() else {
            let (name, revision, data) = extension(self.target)?;
            return Some(rule.target(&name, revision, data));
        };
        let verdict = match (verdict, starts.get(&(verdict as usize))) {
            (DROP, _) => Verdict::Drop,
            (ACCEPT, _) => Verdict::Accept,
            (..0, _) => Verdict::Return,
            (_, Some(chain)) if is_goto => Verdict::goto(chain),
            (_, Some(chain)) => Verdict::jump(chain),
            (_, None) => Verdict::Continue,
        };
        Some(rule.finish().verdict(verdict))
    }
}

/// The name, the revision and the data of a match or a target.
fn extension(bytes: &[u8]) -> Option<(String, u32, &[u8])> {
    let ([_, _, name @ .., revision], data) = bytes.split_first_chunk::<NAME_BYTES>()?;
    Some((text(name), (*revision).into(), data))
}
