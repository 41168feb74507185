//! Lists and watch events in JSON.

use std::marker::PhantomData;

use serde::Deserialize;
use serde::de::{DeserializeOwned, DeserializeSeed, IgnoredAny};
use serde_json::value::RawValue;

use super::body::Body;
use super::item::{Change, Item, Malformed, Page, Sink};
use super::status::Status;
use crate::object::{Kind, OfKind};
use crate::watch::error::Result;

pub(super) async fn event(body: &mut Body, kind: Kind) -> Result<Option<(Change, Item)>> {
    #[derive(Deserialize)]
    struct Line<'a> {
        r#type: &'a str,
        #[serde(borrow)]
        object: &'a RawValue,
    }
    if peek(body).await?.is_none() {
        return Ok(None);
    }
    let mut searched = 0;
    let length = loop {
        match memchr::memchr(b'\n', &body.rest()[searched..]) {
            Some(at) => break searched + at,
            None => searched = body.rest().len(),
        }
        if !body.fill().await? {
            break searched;
        }
    };
    let is_last = length == body.rest().len();
    let text = String::from_utf8_lossy(body.consume(length));
    let line: Line<'_> = match serde_json::from_str(&text) {
        // The next watch will send all of an event that was cut off.
        Err(error) if is_last && error.is_eof() => return Ok(None),
        line => line.map_err(Malformed::because)?,
    };
    let object = line.object.get();
    let Some(change) = Change::named(line.r#type) else {
        let status: Status = serde_json::from_str(object).map_err(Malformed::because)?;
        return Err(status.into());
    };
    let mut json = serde_json::Deserializer::from_str(object);
    let item = match OfKind(kind).deserialize(&mut json) {
        Ok(object) => Item::Whole(object),
        Err(cause) => {
            let name = serde_json::from_str(object).map_err(Malformed::because)?;
            Item::damaged(name, cause)
        }
    };
    Ok(Some((change, item)))
}

/// `None` if it is some other object.
pub(super) async fn list(body: &mut Body, kind: Kind, to: &mut impl Sink) -> Result<Option<Page>> {
    let (mut page, mut has_items) = (None, false);
    expect(body, b'{').await?;
    loop {
        let key: String = value(body).await?;
        expect(body, b':').await?;
        has_items |= key == "items";
        match key.as_str() {
            "metadata" => page = value(body).await?,
            "items" if accept(body, b'[').await? => items(body, kind, to).await?,
            "items" => value::<()>(body).await?,
            _ => _ = value::<IgnoredAny>(body).await?,
        }
        if !accept(body, b',').await? {
            break;
        }
    }
    expect(body, b'}').await?;
    Ok(page.filter(|_| has_items))
}

async fn items(body: &mut Body, kind: Kind, to: &mut impl Sink) -> Result<()> {
    let mut more = peek(body).await? != Some(b']');
    while more {
        let item = match decode(body, OfKind(kind)).await? {
            Ok(object) => Item::Whole(object),
            Err(cause) => Item::damaged(value(body).await?, cause),
        };
        to.take(item).await;
        more = accept(body, b',').await?;
    }
    expect(body, b']').await
}

async fn value<T: DeserializeOwned>(body: &mut Body) -> Result<T> {
    Ok(decode(body, PhantomData::<T>).await??)
}

/// The outer error is the connection's. After an inner one, the decoder's, the value is unconsumed.
async fn decode<T>(
    body: &mut Body,
    seed: impl for<'de> DeserializeSeed<'de, Value = T> + Copy,
) -> Result<serde_json::Result<T>> {
    loop {
        let available = body.rest().len();
        let mut json = serde_json::Deserializer::from_slice(body.rest());
        let result = seed.deserialize(&mut json);
        let length = json.into_iter::<IgnoredAny>().byte_offset();
        // Whatever reaches the end of the buffer may have been cut, even a good number.
        if length == available || result.as_ref().is_err_and(serde_json::Error::is_eof) {
            // Waiting for twice as much keeps the cost of a large object linear.
            while body.rest().len() <= 2 * available && body.fill().await? {}
            if body.rest().len() > available {
                continue;
            }
        }
        body.consume(if result.is_ok() { length } else { 0 });
        return Ok(result);
    }
}

async fn expect(body: &mut Body, byte: u8) -> Result<()> {
    match accept(body, byte).await? {
        true => Ok(()),
        false => Err(format!("the answer is not a List: expected `{}`", byte as char).into()),
    }
}

async fn accept(body: &mut Body, byte: u8) -> Result<bool> {
    let found = peek(body).await? == Some(byte);
    body.consume(found.into());
    Ok(found)
}

/// Consumes white space, and returns the byte after it.
async fn peek(body: &mut Body) -> Result<Option<u8>> {
    // It stays in the buffer until it ends, so that the limit of an object holds for it too.
    let mut spaces = 0;
    loop {
        spaces = body.rest().len() - body.rest()[spaces..].trim_ascii_start().len();
        if spaces < body.rest().len() || !body.fill().await? {
            body.consume(spaces);
            return Ok(body.rest().first().copied());
        }
    }
}
