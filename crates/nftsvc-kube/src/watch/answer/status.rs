//! Why the server refused a request or ended a watch.

use std::time::{Duration, SystemTime};

use hyper::header::RETRY_AFTER;
use hyper::http::response::Parts;
use jiff::fmt::rfc2822::DateTimeParser;
use serde::Deserialize;

use crate::watch::error::BoxError;

/// In characters.
const LONGEST_MESSAGE: usize = 300;

#[derive(prost::Message, Deserialize, thiserror::Error)]
#[serde(default)]
#[error("the server said {code}: {message:?}")]
pub(in crate::watch) struct Status {
    #[prost(string, tag = 3)]
    message: String,
    #[prost(message, tag = 5)]
    details: Option<Details>,
    #[prost(int32, tag = 6)]
    pub code: i32,
}

#[derive(prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Details {
    #[prost(uint64, tag = 5)]
    retry_after_seconds: u64,
}

impl Status {
    /// An overloaded server, or a proxy in front of it, sends a `body` that is no Status.
    pub(super) fn of_refusal(head: &Parts, decoded: Option<Self>, body: &[u8]) -> Self {
        let mut status = decoded.unwrap_or_else(|| {
            let text = String::from_utf8_lossy(body.trim_ascii());
            Self {
                message: text.chars().take(LONGEST_MESSAGE).collect(),
                ..Self::default()
            }
        });
        status.code = head.status.as_u16().into();
        let header = head.headers.get(RETRY_AFTER);
        if let Some(seconds) = header.and_then(|value| seconds_until(value.to_str().ok()?)) {
            let asked = &mut status.details.get_or_insert_default().retry_after_seconds;
            *asked = seconds.max(*asked);
        }
        status
    }

    /// Whether our resource version is too old for the server, or newer than its own. Any other 504
    /// is a timeout, and a list from etcd would make that worse.
    pub fn refuses_version(&self) -> bool {
        self.code == 410 || self.message.contains("Too large resource version")
    }
}

/// `Retry-After` is a number of seconds or a date.
fn seconds_until(text: &str) -> Option<u64> {
    text.parse().ok().or_else(|| {
        let time = SystemTime::from(DateTimeParser::new().parse_timestamp(text).ok()?);
        Some(time.duration_since(SystemTime::now()).ok()?.as_secs() + 1)
    })
}

/// The pause that the server asked for with this error, or zero.
pub(in crate::watch) fn retry_after(error: &BoxError) -> Duration {
    let details = error
        .downcast_ref()
        .and_then(|it: &Status| it.details.as_ref());
    Duration::from_secs(details.map_or(0, |details| details.retry_after_seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longer_of_the_headers_pause_and_the_bodys_counts() {
        let asked = |header: &str, body: &str| {
            let response = hyper::Response::builder().header(RETRY_AFTER, header);
            let (head, ()) = response.body(()).unwrap().into_parts();
            let status = Status::of_refusal(&head, serde_json::from_str(body).ok(), b"");
            retry_after(&status.into()).as_secs()
        };
        let body = r#"{"details":{"retryAfterSeconds":20}}"#;
        assert_eq!(asked("8", "Too many requests, please try again later."), 8);
        assert_eq!([asked("8", body), asked("90", body)], [20, 90]);
        assert_eq!([asked("soon", ""), asked("-1", "")], [0, 0]);
        assert_eq!(asked("Sun, 06 Nov 1994 08:49:37 GMT", ""), 0);
        assert!(asked("Fri, 01 Jan 2100 00:00:00 GMT", "") > 3600);
    }
}
