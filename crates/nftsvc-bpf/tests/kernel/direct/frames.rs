//! Builds frames, and runs XDP programs on them.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const FIN: u8 = 1;
pub const SYN: u8 = 2;
pub const ACK: u8 = 16;

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// An IP packet, before it is written.
#[derive(Clone, Debug)]
pub struct Packet {
    pub from: IpAddr,
    pub to: IpAddr,
    pub protocol: u8,
    pub payload: Vec<u8>,
    /// IPv4 options, or IPv6 extensions with 8 bytes of this each.
    pub options: usize,
    /// The id, the offset in units of 8 bytes, and whether more follow.
    pub fragment: Option<(u16, u16, bool)>,
}

impl Packet {
    pub fn new(from: IpAddr, to: IpAddr, protocol: u8, payload: Vec<u8>) -> Self {
        Self {
            from,
            to,
            protocol,
            payload,
            options: 0,
            fragment: None,
        }
    }

    /// With `flags` if it is TCP. It has no checksum.
    pub fn transport(protocol: u8, from: SocketAddr, to: SocketAddr, flags: u8) -> Self {
        let mut payload = [from.port(), to.port()].map(u16::to_be_bytes).concat();
        match protocol {
            TCP => payload.extend([0, 0, 0, 1, 0, 0, 0, 1, 0x50, flags, 1, 0, 0, 0, 0, 0]),
            _ => payload.extend([0, 8, 0, 0]),
        }
        Self::new(from.ip(), to.ip(), protocol, payload)
    }

    /// What a router at `from` says when `self` is too big.
    pub fn too_big(&self, from: IpAddr) -> Self {
        let (protocol, kind) = if from.is_ipv4() {
            (1, [3, 4])
        } else {
            (58, [2, 0])
        };
        let payload = [&kind[..], &[0, 0, 0, 0, 5, 0], &self.bytes()].concat();
        Self::new(from, self.from, protocol, payload)
    }

    pub fn bytes(&self) -> Vec<u8> {
        let addresses = [octets(self.from), octets(self.to)].concat();
        let (id, offset, more) = self.fragment.unwrap_or_default();
        if self.from.is_ipv4() {
            let length = 20 + 8 * self.options;
            let words = [
                0x4000 | (length as u16 / 4) << 8,
                (length + self.payload.len()) as u16,
                id,
                offset | u16::from(more) << 13,
                64 << 8 | u16::from(self.protocol),
                0,
            ];
            let start = words.map(u16::to_be_bytes).concat();
            let mut header = [start, addresses, vec![1; 8 * self.options]].concat();
            let words = header
                .as_chunks()
                .0
                .iter()
                .map(|&it| u16::from_be_bytes(it));
            let sum = words.map(u32::from).sum::<u32>() % 0xffff;
            header[10..12].copy_from_slice(&(!(sum as u16)).to_be_bytes());
            return [header, self.payload.clone()].concat();
        }
        let (mut next, mut payload) = (self.protocol, self.payload.clone());
        if self.fragment.is_some() {
            let words = [u16::from(next) << 8, offset << 3 | u16::from(more), 0, id];
            (next, payload) = (44, [words.map(u16::to_be_bytes).concat(), payload].concat());
        }
        for _ in 0..self.options {
            (next, payload) = (60, [vec![next, 0, 1, 4, 0, 0, 0, 0], payload].concat());
        }
        let [high, low] = (payload.len() as u16).to_be_bytes();
        [vec![0x60, 0, 0, 0, high, low, next, 64], addresses, payload].concat()
    }

    pub fn frame(&self, from: [u8; 6], to: [u8; 6]) -> Vec<u8> {
        let kind = if self.from.is_ipv4() {
            [8, 0]
        } else {
            [0x86, 0xdd]
        };
        [&to[..], &from, &kind, &self.bytes()].concat()
    }
}

/// The verdict of an XDP program on a frame, and the frame afterwards. Nothing is sent.
#[allow(unsafe_code)]
pub fn run(program: impl AsFd, frame: &[u8]) -> (u32, Vec<u8>) {
    const PROG_TEST_RUN: i32 = 10;
    let mut after = vec![0_u8; frame.len()];
    let (program, length) = (program.as_fd().as_raw_fd() as u64, frame.len() as u64);
    let (input, output) = (frame.as_ptr() as u64, after.as_mut_ptr() as u64);
    let mut attributes = [
        program,
        length << 32 | length,
        input,
        output,
        0,
        0,
        0,
        0,
        0,
        0,
    ];
    // SAFETY: these are the command's 80 bytes, and the buffers have the lengths that they state.
    let result = unsafe { libc::syscall(libc::SYS_bpf, PROG_TEST_RUN, &raw mut attributes, 80) };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
    ((attributes[0] >> 32) as u32, after)
}
