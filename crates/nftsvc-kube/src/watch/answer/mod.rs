//! Decodes lists and watch events as their bytes arrive, so that no whole list is ever in memory.

mod body;
mod item;
mod json;
mod protobuf;
mod schema;
mod status;

use hyper::Response;
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;

use super::error::Result;
use crate::object::Kind;
use body::Body;
pub(super) use item::{Change, Item, Malformed, Page, Sink};
pub(super) use status::{Status, retry_after};

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
/// Protobuf has fewer bytes, and costs the server less to write.
pub(super) const ACCEPTED: &str = "application/vnd.kubernetes.protobuf,application/json";

/// The body of an answer whose status is good.
pub(super) struct Answer {
    body: Body,
    is_protobuf: bool,
}

impl Answer {
    /// A refusal is a [`Status`].
    pub async fn new(response: Response<Incoming>) -> Result<Self> {
        let (head, body) = response.into_parts();
        let form = head.headers.get(CONTENT_TYPE);
        let is_protobuf = form.is_some_and(|form| form.as_bytes().starts_with(PROTOBUF.as_bytes()));
        let mut body = Body::new(body, &head.headers);
        if head.status.is_success() {
            return Ok(Self { body, is_protobuf });
        }
        let text = body.beginning().await;
        let status = match is_protobuf {
            true => protobuf::status(text).ok(),
            false => serde_json::from_slice(text).ok(),
        };
        Err(Status::of_refusal(&head, status, text).into())
    }

    /// Reads a List, and hands over its items one by one.
    pub async fn list(mut self, kind: Kind, items: &mut impl Sink) -> Result<Page> {
        let page = match self.is_protobuf {
            true => protobuf::list(&mut self.body, kind, items).await?,
            false => json::list(&mut self.body, kind, items).await?,
        };
        // To take anything else for an empty list would delete every Service.
        let page = page.filter(|page| !page.resource_version.is_empty());
        let page = page.ok_or("the answer is not a List")?;
        // Reading to the end checks gzip's sum, and lets the connection be used again.
        while self.body.fill().await? {}
        Ok(page)
    }

    /// The next event of a watch, or `None` at its end. An error event is a [`Status`].
    pub async fn event(&mut self, kind: Kind) -> Result<Option<(Change, Item)>> {
        self.body.renew_allowance();
        match self.is_protobuf {
            true => protobuf::event(&mut self.body, kind).await,
            false => json::event(&mut self.body, kind).await,
        }
    }
}
