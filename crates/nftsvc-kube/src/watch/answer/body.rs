//! The bytes of an answer, decompressed, and held to the limits.

use std::io::Write;
use std::mem::take;

use flate2::write::MultiGzDecoder;
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::{Buf, Bytes, Incoming};
use hyper::header::CONTENT_ENCODING;

use super::item::Malformed;
use crate::limits;
use crate::watch::error::{About, Result};

/// As much of a refusal as is read.
const BEGINNING: usize = 16 << 10;

pub(super) struct Body {
    /// `None` once it has ended.
    source: Option<Incoming>,
    gzip: Option<MultiGzDecoder<Vec<u8>>>,
    compressed: Bytes,
    buffer: Vec<u8>,
    used: usize,
    /// Of the list, or of the event that is being read.
    bytes: usize,
}

impl Body {
    pub fn new(source: Incoming, headers: &HeaderMap) -> Self {
        let encoding = headers.get(CONTENT_ENCODING);
        let gzip = encoding.filter(|name| name.as_bytes().eq_ignore_ascii_case(b"gzip"));
        Self {
            source: Some(source),
            gzip: gzip.map(|_| MultiGzDecoder::new(Vec::new())),
            compressed: Bytes::new(),
            buffer: Vec::new(),
            used: 0,
            bytes: 0,
        }
    }

    /// What has been read, and not yet consumed.
    pub fn rest(&self) -> &[u8] {
        &self.buffer[self.used..]
    }

    pub fn consume(&mut self, length: usize) -> &[u8] {
        self.used += length;
        &self.buffer[self.used - length..self.used]
    }

    /// A watch has no limit as a whole.
    pub fn renew_allowance(&mut self) {
        self.bytes = 0;
    }

    pub async fn beginning(&mut self) -> &[u8] {
        _ = self.has(BEGINNING).await;
        self.rest()
    }

    /// Reads until there are `length` bytes, and says whether there are.
    pub async fn has(&mut self, length: usize) -> Result<bool> {
        check(length, limits::SERVED_OBJECT_BYTES, "an object")?;
        while self.rest().len() < length && self.fill().await? {}
        Ok(self.rest().len() >= length)
    }

    /// Reads some more, unless the body has ended.
    pub async fn fill(&mut self) -> Result<bool> {
        self.buffer.drain(..take(&mut self.used));
        let before = self.buffer.len();
        check(before, limits::SERVED_OBJECT_BYTES, "an object")?;
        check(self.bytes, limits::SERVED_LIST_BYTES, "the answer")?;
        if self.compressed.is_empty() {
            let Some(source) = &mut self.source else {
                return Ok(false);
            };
            match source.frame().await.transpose()? {
                Some(frame) => self.compressed = frame.into_data().unwrap_or_default(),
                None => self.source = None,
            }
        }
        match &mut self.gzip {
            None => self.buffer.extend_from_slice(&take(&mut self.compressed)),
            Some(gzip) => {
                // One call inflates no more than its own small buffer, whatever the ratio.
                let taken = match self.source {
                    Some(_) => gzip.write(&self.compressed),
                    None => gzip.try_finish().map(|()| 0),
                };
                let taken = taken.and_then(|taken| gzip.flush().map(|()| taken));
                self.compressed.advance(taken.about("bad gzip")?);
                self.buffer.append(gzip.get_mut());
                // Inflating waits for nothing, and other tasks need their turn.
                tokio::task::consume_budget().await;
            }
        }
        self.bytes += self.buffer.len() - before;
        Ok(self.source.is_some() || self.buffer.len() > before)
    }
}

fn check(bytes: usize, limit: usize, what: &str) -> Result<()> {
    crate::ReadError::check_size(bytes, limit, what).map_err(Malformed::because)
}
