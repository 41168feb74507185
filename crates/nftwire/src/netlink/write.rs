//! Writes messages and attributes straight into one buffer.

use super::{HEADER_LEN, flag};

pub(crate) const NESTED: u16 = 0x8000;

/// A buffer of messages. Numbers in attributes are big-endian, as netfilter has them.
#[derive(Debug, Default)]
pub(crate) struct Writer {
    bytes: Vec<u8>,
    overflowed: bool,
}

impl Writer {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.overflowed = false;
    }

    pub fn reserve(&mut self, additional: usize) {
        self.bytes.reserve(additional);
    }

    /// Whether an attribute outgrew its 16-bit length. Such a buffer must not be sent.
    pub fn overflowed(&self) -> bool {
        self.overflowed
    }

    /// Starts a request whose family header is `header`. Pass the result to [`Self::end_message`].
    pub fn begin_message(&mut self, kind: u16, flags: u16, sequence: u32, header: &[u8]) -> usize {
        let start = self.len();
        let mut head = [0; HEADER_LEN];
        head[4..6].copy_from_slice(&kind.to_ne_bytes());
        head[6..8].copy_from_slice(&(flags | flag::REQUEST).to_ne_bytes());
        head[8..12].copy_from_slice(&sequence.to_ne_bytes());
        self.bytes.extend_from_slice(&head);
        self.raw(header);
        start
    }

    pub fn end_message(&mut self, start: usize) {
        let len = (self.len() - start) as u32;
        self.bytes[start..start + 4].copy_from_slice(&len.to_ne_bytes());
    }

    /// Starts a nested attribute. Pass the result to [`Self::end`].
    #[inline]
    pub fn begin(&mut self, kind: u16) -> usize {
        let start = self.len();
        self.header(kind | NESTED, 0);
        start
    }

    #[inline]
    pub fn end(&mut self, start: usize) {
        let len = self.checked(self.len() - start);
        self.bytes[start..start + 2].copy_from_slice(&len);
    }

    #[inline]
    pub fn nest(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) -> &mut Self {
        let start = self.begin(kind);
        fill(self);
        self.end(start);
        self
    }

    /// Writes an attribute and returns its payload, for changes in place.
    #[inline]
    pub fn put_mut(&mut self, kind: u16, payload: &[u8]) -> &mut [u8] {
        self.header(kind, payload.len());
        let start = self.len();
        self.raw(payload);
        &mut self.bytes[start..start + payload.len()]
    }

    #[inline]
    pub fn put(&mut self, kind: u16, payload: &[u8]) -> &mut Self {
        self.put_mut(kind, payload);
        self
    }

    #[inline]
    pub fn u32(&mut self, kind: u16, value: u32) -> &mut Self {
        self.put(kind, &value.to_be_bytes())
    }

    #[inline]
    pub fn u64(&mut self, kind: u16, value: u64) -> &mut Self {
        self.put(kind, &value.to_be_bytes())
    }

    #[inline]
    pub fn str(&mut self, kind: u16, text: &str) -> &mut Self {
        self.header(kind, text.len() + 1);
        self.bytes.extend_from_slice(text.as_bytes());
        self.bytes.extend_from_slice(&[0; 4][text.len() % 4..]);
        self
    }

    /// Appends bytes that are encoded already, and pads them.
    #[inline]
    pub fn raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        if !bytes.len().is_multiple_of(4) {
            self.bytes.extend_from_slice(&[0; 4][bytes.len() % 4..]);
        }
    }

    #[inline]
    fn header(&mut self, kind: u16, payload_len: usize) {
        let ([a, b], [c, d]) = (self.checked(payload_len + 4), kind.to_ne_bytes());
        self.bytes.extend_from_slice(&[a, b, c, d]);
    }

    #[inline]
    fn checked(&mut self, len: usize) -> [u8; 2] {
        self.overflowed |= len > usize::from(u16::MAX);
        (len as u16).to_ne_bytes()
    }
}
