//! Decodes lists and watch events as their bytes arrive, so that no whole list is ever in memory.

use std::marker::PhantomData;

use http_body_util::BodyExt;
use kube::client::Body;
use serde::Deserialize;
use serde::de::{DeserializeOwned, DeserializeSeed, IgnoredAny};
use serde_json::value::RawValue;
use tower::BoxError;

use crate::limits;
use crate::object::{Kind, Object, OfKind};

/// In bytes. etcd stores at most 1.5 MiB by default.
const LARGEST_OBJECT: usize = 16 * limits::CONFIG_BYTES;

/// An object, or what can be told of one that cannot be decoded.
pub(super) enum Item {
    Whole(Object),
    Damaged {
        id: String,
        version: String,
        cause: serde_json::Error,
    },
}

impl Item {
    fn damaged(Named { metadata }: Named, cause: serde_json::Error) -> Self {
        let namespace = metadata.namespace.map(|namespace| namespace + "/");
        let id = namespace.unwrap_or_default() + &metadata.name;
        let version = metadata.resource_version;
        Self::Damaged { id, version, cause }
    }

    pub fn id(&self) -> &str {
        match self {
            Self::Whole(object) => object.id(),
            Self::Damaged { id, .. } => id,
        }
    }

    pub fn resource_version(&self) -> &str {
        match self {
            Self::Whole(object) => object.resource_version(),
            Self::Damaged { version, .. } => version,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Named {
    metadata: Metadata,
}

/// The `metadata` of an object or of a List.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    name: String,
    namespace: Option<String>,
    pub resource_version: String,
    pub r#continue: Option<String>,
}

/// Why the server refused a request or ended a watch.
#[derive(Debug, Default, Deserialize, thiserror::Error)]
#[serde(default)]
#[error("the server said {code}: {message:?}")]
pub(super) struct Status {
    pub code: u16,
    pub message: String,
    pub details: Details,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Details {
    pub retry_after_seconds: u64,
}

/// The type of a watch event.
pub(super) enum Change {
    Put,
    Delete,
    Bookmark,
}

/// The body of an answer.
pub(super) struct Stream {
    body: Body,
    buffer: Vec<u8>,
    used: usize,
}

impl Stream {
    pub fn new(body: Body) -> Self {
        let (buffer, used) = (Vec::new(), 0);
        Self { body, buffer, used }
    }

    /// The next event of a watch, or `None` at its end. An error event is a [`Status`].
    pub async fn event(&mut self, kind: Kind) -> Result<Option<(Change, Item)>, BoxError> {
        #[derive(Deserialize)]
        struct Line<'a> {
            r#type: &'a str,
            #[serde(borrow)]
            object: &'a RawValue,
        }
        if self.peek().await?.is_none() {
            return Ok(None);
        }
        let mut searched = 0;
        let length = loop {
            match memchr::memchr(b'\n', &self.rest()[searched..]) {
                Some(at) => break searched + at,
                None => searched = self.rest().len(),
            }
            if !self.fill().await? {
                break searched;
            }
        };
        self.used += length;
        let text = String::from_utf8_lossy(&self.buffer[self.used - length..self.used]);
        let line: Line<'_> = serde_json::from_str(&text)?;
        let object = line.object.get();
        let change = match line.r#type {
            "ADDED" | "MODIFIED" => Change::Put,
            "DELETED" => Change::Delete,
            "ERROR" => return Err(serde_json::from_str::<Status>(object)?.into()),
            _ => Change::Bookmark,
        };
        let mut json = serde_json::Deserializer::from_str(object);
        let item = match OfKind(kind).deserialize(&mut json) {
            Ok(object) => Item::Whole(object),
            Err(cause) => Item::damaged(serde_json::from_str(object)?, cause),
        };
        Ok(Some((change, item)))
    }

    /// Reads a List, and hands over its items one by one.
    pub async fn list(&mut self, kind: Kind, items: &mut impl Sink) -> Result<Metadata, BoxError> {
        let (mut metadata, mut has_items) = (Metadata::default(), false);
        self.expect(b'{').await?;
        loop {
            let key: String = self.value().await?;
            self.expect(b':').await?;
            has_items |= key == "items";
            match key.as_str() {
                "metadata" => metadata = self.value().await?,
                "items" if self.accept(b'[').await? => self.items(kind, items).await?,
                "items" => self.value::<()>().await?,
                _ => _ = self.value::<IgnoredAny>().await?,
            }
            if !self.accept(b',').await? {
                break;
            }
        }
        self.expect(b'}').await?;
        // To take anything else for an empty list would delete every Service.
        if !has_items || metadata.resource_version.is_empty() {
            return Err("the answer is not a List".into());
        }
        // Reading to the end lets the connection be used again.
        self.peek().await?;
        Ok(metadata)
    }

    async fn items(&mut self, kind: Kind, items: &mut impl Sink) -> Result<(), BoxError> {
        let mut more = self.peek().await? != Some(b']');
        while more {
            let item = match self.decode(OfKind(kind)).await? {
                Ok(object) => Item::Whole(object),
                Err(cause) => Item::damaged(self.value().await?, cause),
            };
            items.take(item).await;
            more = self.accept(b',').await?;
        }
        self.expect(b']').await
    }

    pub async fn value<T: DeserializeOwned>(&mut self) -> Result<T, BoxError> {
        Ok(self.decode(PhantomData::<T>).await??)
    }

    /// The outer error is the connection's. After an inner one, the decoder's, the value is unconsumed.
    async fn decode<T>(
        &mut self,
        seed: impl for<'de> DeserializeSeed<'de, Value = T> + Copy,
    ) -> Result<serde_json::Result<T>, BoxError> {
        loop {
            let available = self.rest().len();
            let mut json = serde_json::Deserializer::from_slice(self.rest());
            let result = seed.deserialize(&mut json);
            let length = json.into_iter::<IgnoredAny>().byte_offset();
            // Whatever reaches the end of the buffer may have been cut, even a good number.
            if length == available || result.as_ref().is_err_and(serde_json::Error::is_eof) {
                // Waiting for twice as much keeps the cost of a large object linear.
                while self.rest().len() <= 2 * available && self.fill().await? {}
                if self.rest().len() > available {
                    continue;
                }
            }
            self.used += if result.is_ok() { length } else { 0 };
            return Ok(result);
        }
    }

    async fn expect(&mut self, byte: u8) -> Result<(), BoxError> {
        match self.accept(byte).await? {
            true => Ok(()),
            false => Err(format!("the answer is not a List: expected `{}`", byte as char).into()),
        }
    }

    async fn accept(&mut self, byte: u8) -> Result<bool, BoxError> {
        let found = self.peek().await? == Some(byte);
        self.used += usize::from(found);
        Ok(found)
    }

    /// The next byte that is not white space.
    async fn peek(&mut self) -> Result<Option<u8>, BoxError> {
        loop {
            self.used = self.buffer.len() - self.rest().trim_ascii_start().len();
            if !self.rest().is_empty() || !self.fill().await? {
                return Ok(self.rest().first().copied());
            }
        }
    }

    fn rest(&self) -> &[u8] {
        &self.buffer[self.used..]
    }

    /// Reads some more, unless the body has ended.
    async fn fill(&mut self) -> Result<bool, BoxError> {
        self.buffer.drain(..std::mem::take(&mut self.used));
        if self.buffer.len() > LARGEST_OBJECT {
            let limit = LARGEST_OBJECT >> 20;
            return Err(format!("an object is over the limit of {limit} MiB").into());
        }
        let Some(frame) = self.body.frame().await else {
            self.body = Body::empty();
            return Ok(false);
        };
        self.buffer
            .extend_from_slice(&frame?.into_data().unwrap_or_default());
        Ok(true)
    }
}

/// Takes the items of a list.
pub(super) trait Sink {
    fn take(&mut self, item: Item) -> impl Future<Output = ()> + Send;
}
