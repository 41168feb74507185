//! Lists and watch events in Kubernetes' protobuf encoding.
//!
//! A document is a magic number and an [`Envelope`]. A watch is a series of [`WatchEvent`]s, each
//! after its length.

use prost::Message;

use super::body::Body;
use super::item::{Change, Item, Malformed, Named, Page, Sink};
use super::schema;
use super::status::Status;
use crate::object::Kind;
use crate::watch::error::Result;

const MAGIC: &[u8] = b"k8s\0";
const CUT_OFF: &str = "the answer is cut off";
/// What begins the first and the second field of a message, where both have a length.
const FIRST_FIELD: u8 = 1 << 3 | 2;
const SECOND_FIELD: u8 = 2 << 3 | 2;

#[derive(Message)]
struct Envelope {
    #[prost(bytes, tag = 2)]
    content: Vec<u8>,
}

/// The first field of an envelope.
#[derive(Message)]
struct TypeMeta {
    #[prost(string, tag = 2)]
    kind: String,
}

#[derive(Message)]
struct WatchEvent {
    #[prost(string, tag = 1)]
    change: String,
    #[prost(message, required, tag = 2)]
    object: Embedded,
}

#[derive(Message)]
struct Embedded {
    #[prost(bytes, tag = 1)]
    document: Vec<u8>,
}

pub(super) fn status(document: &[u8]) -> Result<Status> {
    decode(&content(document)?)
}

pub(super) async fn event(body: &mut Body, kind: Kind) -> Result<Option<(Change, Item)>> {
    body.has(4).await?;
    let length = body.rest().first_chunk().copied().map(u32::from_be_bytes);
    let length = (length.unwrap_or_default() as usize).saturating_add(4);
    // The next watch will send all of an event that was cut off.
    if !body.has(length).await? {
        return Ok(None);
    }
    let event: WatchEvent = decode(&body.consume(length)[4..])?;
    let document = &event.object.document;
    match Change::named(&event.change) {
        Some(change) => Ok(Some((change, item(kind, &content(document)?)?))),
        None => Err(status(document)?.into()),
    }
}

/// `None` if it is some other object. prost decodes only whole messages, so the envelope and the
/// List are taken apart here.
pub(super) async fn list(body: &mut Body, kind: Kind, to: &mut impl Sink) -> Result<Option<Page>> {
    if bytes(body, MAGIC.len()).await? != MAGIC {
        return Ok(None);
    }
    let (FIRST_FIELD, length, _) = field(body).await? else {
        return Ok(None);
    };
    if decode::<TypeMeta>(bytes(body, length).await?)?.kind != format!("{kind}List") {
        return Ok(None);
    }
    let (SECOND_FIELD, mut left, _) = field(body).await? else {
        return Ok(None);
    };
    let mut page = None;
    while left > 0 {
        let (key, length, header) = field(body).await?;
        let value = bytes(body, length).await?;
        left = left.checked_sub(header + length).ok_or(CUT_OFF)?;
        match key {
            FIRST_FIELD => page = Some(decode(value)?),
            SECOND_FIELD => to.take(item(kind, value)?).await,
            _ => return Ok(None),
        }
    }
    Ok(page)
}

/// Reads the header of a field: its key, the length of its value, and the header's own length.
async fn field(body: &mut Body) -> Result<(u8, usize, usize)> {
    const LONGEST_HEADER: usize = 11;
    body.has(LONGEST_HEADER).await?;
    let (&key, mut rest) = body.rest().split_first().ok_or(CUT_OFF)?;
    let length = prost::decode_length_delimiter(&mut rest)?;
    let header = body.rest().len() - rest.len();
    body.consume(header);
    Ok((key, length, header))
}

async fn bytes(body: &mut Body, length: usize) -> Result<&[u8]> {
    match body.has(length).await? {
        true => Ok(body.consume(length)),
        false => Err(CUT_OFF.into()),
    }
}

fn item(kind: Kind, message: &[u8]) -> Result<Item> {
    match schema::object(kind, message) {
        Ok(object) => Ok(Item::Whole(object)),
        Err(cause) => Ok(Item::damaged(decode::<Named>(message)?, cause)),
    }
}

fn content(document: &[u8]) -> Result<Vec<u8>> {
    let envelope = document.strip_prefix(MAGIC);
    let envelope = envelope.ok_or_else(|| Malformed::because("the object is not protobuf"))?;
    Ok(decode::<Envelope>(envelope)?.content)
}

fn decode<T: Message + Default>(message: &[u8]) -> Result<T> {
    T::decode(message).map_err(Malformed::because)
}
