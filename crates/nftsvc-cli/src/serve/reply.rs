//! Bodies in and out, and refusals.

use std::convert::Infallible;
use std::fmt::Display;
use std::time::Duration;

use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use nftsvc::driver::Failure;
use nftsvc::{Problem, format};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, SemaphorePermit};

pub type Response = hyper::Response<UnsyncBoxBody<Bytes, Infallible>>;

const MOST_BYTES: usize = 256 << 20;
/// For the bodies of all requests that are not small, so that slow clients cannot fill the memory.
static ROOM: Semaphore = Semaphore::const_new(2 * MOST_BYTES);
/// For the next part of a body.
const BODY_PATIENCE: Duration = Duration::from_secs(10);
/// What is larger is parsed on a thread of its own.
const SMALL_BYTES: usize = 16 << 10;

/// Why a request was not carried out.
#[derive(Clone, Debug, Serialize)]
pub struct Refusal {
    #[serde(skip)]
    status: StatusCode,
    pub error: String,
    /// Where in the body.
    #[serde(skip_serializing_if = "String::is_empty")]
    path: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    problems: Vec<Problem>,
}

impl Refusal {
    pub fn new(status: StatusCode, error: impl Display) -> Self {
        Self {
            status,
            error: format!("{error:#}"),
            path: String::new(),
            problems: Vec::new(),
        }
    }

    pub fn bad(path: impl Display, cause: impl Display) -> Self {
        Self {
            path: path.to_string(),
            ..Self::new(StatusCode::BAD_REQUEST, format_args!("{path}: {cause}"))
        }
    }

    pub fn invalid(problems: Vec<Problem>) -> Option<Self> {
        let first = Self::new(StatusCode::UNPROCESSABLE_ENTITY, problems.first()?);
        Some(Self { problems, ..first })
    }

    pub fn too_many(subject: &str, entries: usize, limit: usize) -> Self {
        let error = format!(
            "{subject} would take {entries} entries in the kernel, over the limit of {limit}"
        );
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, error)
    }

    pub fn response(&self) -> Response {
        let mut response = json(self);
        *response.status_mut() = self.status;
        response
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            anyhow::Error::from(failure),
        )
    }
}

/// With the line's end.
pub fn line(value: &(impl Serialize + ?Sized)) -> Vec<u8> {
    let mut text = serde_json::to_vec(value).expect("our types have no keys but strings");
    text.push(b'\n');
    text
}

pub fn json(value: &(impl Serialize + ?Sized)) -> Response {
    with_body("application/json", Full::from(line(value)))
}

pub fn with_body(
    kind: &'static str,
    body: impl Body<Data = Bytes, Error = Infallible> + Send + 'static,
) -> Response {
    let mut response = Response::new(body.boxed_unsync());
    (response.headers_mut()).insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

/// Large work would hold up the other connections, and small work is done sooner than handed over.
pub async fn aside<T: Send + 'static>(
    is_large: bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    match is_large {
        // A panic ends the process.
        true => tokio::task::spawn_blocking(work)
            .await
            .expect("work is not cancelled"),
        false => work(),
    }
}

/// Reads a whole body as JSON, and hands it to `then`.
pub async fn read<T: DeserializeOwned, U: Send + 'static>(
    body: Incoming,
    then: impl FnOnce(T) -> Result<U, Refusal> + Send + 'static,
) -> Result<U, Refusal> {
    let (bytes, room) = receive(body).await?;
    aside(bytes.len() > SMALL_BYTES, move || {
        let value = parse(&bytes)?;
        drop((bytes, room));
        then(value)
    })
    .await
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Refusal> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let bad = |error: &dyn Display| Refusal::new(StatusCode::BAD_REQUEST, error);
    // Serde would take a list for a record whose fields come in their order.
    if !bytes.trim_ascii_start().starts_with(b"{") {
        return Err(bad(&"the body is not a JSON object in UTF-8"));
    }
    let mut json = serde_json::Deserializer::from_slice(bytes);
    let value = format::read(&mut json).map_err(|error| Refusal {
        path: error.path().into(),
        ..bad(&error)
    })?;
    json.end().map(|()| value).map_err(|error| bad(&error))
}

async fn receive(mut body: Incoming) -> Result<(Vec<u8>, SemaphorePermit<'static>), Refusal> {
    let take = |count: usize| {
        let error = "other requests' bodies fill the server's memory: try again";
        let taken = ROOM.try_acquire_many(count as u32);
        taken.map_err(|_| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, error))
    };
    let (mut bytes, mut room) = (Vec::new(), take(0)?);
    loop {
        room.merge(take(
            bytes.len().saturating_sub(SMALL_BYTES + room.num_permits()),
        )?);
        if (bytes.len() as u64).saturating_add(body.size_hint().lower()) > MOST_BYTES as u64 {
            let error = format!("the body is over the limit of {} MiB", MOST_BYTES >> 20);
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, error));
        }
        let stalled = |_| {
            let error = format!("nothing more of the body came for {BODY_PATIENCE:?}");
            Refusal::new(StatusCode::REQUEST_TIMEOUT, error)
        };
        let frame = tokio::time::timeout(BODY_PATIENCE, body.frame()).await;
        match frame.map_err(stalled)? {
            None => return Ok((bytes, room)),
            Some(Ok(frame)) => bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
            Some(Err(error)) => {
                return Err(Refusal::new(
                    StatusCode::BAD_REQUEST,
                    anyhow::Error::from(error),
                ));
            }
        }
    }
}
