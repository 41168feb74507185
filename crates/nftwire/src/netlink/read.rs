//! Borrowed views of received bytes. None of them can panic: what is cut short just ends.

use std::io;

use super::HEADER_LEN;

const ERROR: u16 = 2;
const DONE: u16 = 3;
const CAPPED: u16 = 0x100;

fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Message<'a> {
    pub kind: u16,
    pub flags: u16,
    pub sequence: u32,
    /// The socket that a reply is for, or whose request caused a notification.
    pub port: u32,
    /// The family header and the attributes.
    pub payload: &'a [u8],
}

/// The messages of a datagram.
pub(crate) fn messages(mut bytes: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let len = u32::from_ne_bytes(array(bytes, 0)?) as usize;
        let message = Message {
            payload: bytes.get(HEADER_LEN..len)?,
            kind: u16::from_ne_bytes(array(bytes, 4)?),
            flags: u16::from_ne_bytes(array(bytes, 6)?),
            sequence: u32::from_ne_bytes(array(bytes, 8)?),
            port: u32::from_ne_bytes(array(bytes, 12)?),
        };
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

impl<'a> Message<'a> {
    /// The attributes after a family header of `header_len` bytes.
    pub fn attributes(&self, header_len: usize) -> Attributes<'a> {
        Attributes(self.payload.get(header_len..).unwrap_or_default())
    }

    /// The outcome of a request, if this is an acknowledgement, an error or the end of a dump.
    pub fn outcome(&self) -> Option<Result<(), Refusal>> {
        if !matches!(self.kind, ERROR | DONE) {
            return None;
        }
        let errno = array(self.payload, 0)
            .map_or(0, i32::from_ne_bytes)
            .saturating_neg();
        if errno <= 0 {
            return Some(Ok(()));
        }
        let explained = self.kind == ERROR && self.flags & CAPPED != 0;
        let details = if explained {
            self.attributes(4 + HEADER_LEN)
        } else {
            Attributes(&[])
        };
        Some(Err(Refusal {
            errno,
            sequence: self.sequence,
            text: details.str(1).map(str::to_owned),
            offset: details
                .array(2)
                .map(|offset| u32::from_ne_bytes(offset) as usize),
        }))
    }
}

/// An error from the kernel, with the details of its extended acknowledgement.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub errno: i32,
    pub sequence: u32,
    pub text: Option<String>,
    /// Where the attribute at fault starts in the request.
    pub offset: Option<usize>,
}

impl From<Refusal> for io::Error {
    fn from(refusal: Refusal) -> Self {
        Self::from_raw_os_error(refusal.errno)
    }
}

/// A run of attributes, which iterates as `(type, payload)`. Numbers are read as big-endian.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attributes<'a>(pub &'a [u8]);

impl<'a> Iterator for Attributes<'a> {
    type Item = (u16, &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let [a, b, c, d] = array(self.0, 0)?;
        let len = usize::from(u16::from_ne_bytes([a, b]));
        let payload = self.0.get(4..len)?;
        self.0 = self.0.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]) & 0x3fff, payload))
    }
}

impl<'a> Attributes<'a> {
    #[inline]
    pub fn get(mut self, kind: u16) -> Option<&'a [u8]> {
        self.find_map(|(found, payload)| (found == kind).then_some(payload))
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.get(kind)?.try_into().ok()
    }

    pub fn u8(self, kind: u16) -> Option<u8> {
        self.array(kind).map(u8::from_be_bytes)
    }

    pub fn u16(self, kind: u16) -> Option<u16> {
        self.array(kind).map(u16::from_be_bytes)
    }

    pub fn u32(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_be_bytes)
    }

    pub fn u64(self, kind: u16) -> Option<u64> {
        self.array(kind).map(u64::from_be_bytes)
    }

    /// A string's bytes, without the terminator.
    pub fn c_str(self, kind: u16) -> Option<&'a [u8]> {
        self.get(kind)?.split(|&byte| byte == 0).next()
    }

    pub fn str(self, kind: u16) -> Option<&'a str> {
        std::str::from_utf8(self.c_str(kind)?).ok()
    }

    pub fn nested(self, kind: u16) -> Option<Self> {
        self.get(kind).map(Self)
    }

    /// The entries of a nested list, which is empty if it is missing.
    pub fn list(self, kind: u16) -> impl Iterator<Item = Self> + Clone {
        self.nested(kind)
            .unwrap_or_default()
            .map(|(_, entry)| Self(entry))
    }
}
