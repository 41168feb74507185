//! What each request does. `openapi.json` describes it.

use std::sync::{Arc, OnceLock};

use hyper::body::Incoming;
use hyper::header::{ALLOW, HeaderValue};
use hyper::{Request, StatusCode};
use nftsvc::driver::Handle;
use nftsvc::explain::{Explainer, Packet};
use nftsvc::format::{self, Document};
use nftsvc::nftwire::Connection;
use nftsvc::{Config, OneLine, Problem, Service};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::batch::{Batch, Changes, Json, Rest};
use super::feed::Door;
use super::reply::{self, Refusal, Response};
use super::store::Store;
use crate::explain;
use crate::socket_lb::Balanced;

type Answer = Result<Response, Refusal>;

pub struct Api {
    driver: Handle,
    store: Arc<Store>,
    feed: Door,
    /// Each explanation reads the whole tables, so they take turns.
    explainer: tokio::sync::Mutex<Config>,
}

/// It is a [`Document`].
#[derive(Serialize)]
struct List {
    version: u32,
    services: Vec<Json>,
}

#[derive(Serialize)]
struct Problems {
    problems: Vec<Problem>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Question {
    from: String,
    to: String,
    interface: Option<String>,
}

impl Api {
    pub fn new(driver: Handle, store: Arc<Store>, feed: Door, config: Config) -> Self {
        Self {
            driver,
            store,
            feed,
            explainer: config.into(),
        }
    }

    pub async fn answer(&self, request: Request<Incoming>) -> Response {
        (self.route(request).await).unwrap_or_else(|refusal| refusal.response())
    }

    async fn route(&self, request: Request<Incoming>) -> Answer {
        let (head, body) = request.into_parts();
        let (path, id) = match head.uri.path().strip_prefix("/v1/services/") {
            Some(id) => ("/v1/services/{id}", decode(id)?),
            None => (head.uri.path(), String::new()),
        };
        let operation = (path, head.method.as_str());
        let force = match (operation, head.uri.query().unwrap_or_default()) {
            (("/v1/services", "PUT"), "force=true") => true,
            (("/v1/services", "PUT"), "force=false") | (_, "") => false,
            (_, query) => {
                let error = format!("the query {query:?} has no meaning here");
                return Err(Refusal::new(StatusCode::BAD_REQUEST, error));
            }
        };
        match operation {
            ("/v1/services/{id}", "GET") => self.get(&id),
            ("/v1/services/{id}", "PUT") => {
                self.change(reply::read(body, |it| put(id, it)).await?)
                    .await
            }
            ("/v1/services/{id}", "DELETE") => {
                self.change(Batch::new("", Vec::new(), &[id], Rest::Stays)?)
                    .await
            }
            ("/v1/services", "GET") => Ok(self.list().await),
            ("/v1/services", "PUT") => {
                self.change(reply::read(body, move |it| replace_all(it, force)).await?)
                    .await
            }
            ("/v1/batch", "POST") => self.change(reply::read(body, batch).await?).await,
            ("/v1/explain", "POST") => self.explain(reply::read(body, packet).await?).await,
            ("/v1/changes", "GET") => self.feed.follow(&self.driver).await,
            ("/v1/problems", "GET") => {
                Ok(tell(self.driver.inspect(|it| it.problems().collect()).await?).await)
            }
            ("/v1/health", "GET") => Ok(self.health()),
            ("/v1/openapi.json", "GET") => Ok(reply::json(description())),
            _ => Ok(unknown(path)),
        }
    }

    fn get(&self, id: &str) -> Answer {
        let missing = || {
            Refusal::new(
                StatusCode::NOT_FOUND,
                format!("there is no Service {}", OneLine(id)),
            )
        };
        Ok(reply::json(&self.store.get(id).ok_or_else(missing)?))
    }

    async fn list(&self) -> Response {
        let store = self.store.clone();
        let list = move || List {
            version: format::VERSION,
            services: store.list(),
        };
        reply::aside(true, move || reply::json(&list())).await
    }

    async fn change(&self, batch: Batch) -> Answer {
        // A refusal stands whatever becomes of the commit, which has other clients' changes.
        let refusal = Arc::new(OnceLock::new());
        let (store, refuse) = (self.store.clone(), refusal.clone());
        let answer = self.driver.change(
            move |dataplane| {
                store
                    .take(batch, dataplane)
                    .map_err(|it| _ = refuse.set(it))
            },
            |ids, report, dataplane| dataplane.problems_of(&ids.unwrap_or_default(), report),
        );
        let problems = answer.await;
        match refusal.get().cloned() {
            Some(refusal) => Err(refusal),
            None => Ok(tell(problems?).await),
        }
    }

    async fn explain(&self, packet: Packet) -> Answer {
        let turn = self.explainer.lock().await;
        let config = turn.clone();
        let read = move || {
            let mut kernel = Connection::open()?;
            let explainer = Explainer::read(&mut kernel, &config)?;
            anyhow::Ok((
                explainer,
                Balanced::read(&config)?,
                kernel.local_addresses()?,
            ))
        };
        let explain = move || {
            let (explainer, balanced, own) =
                read().map_err(|it| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, it))?;
            let found = explainer
                .explain(&packet)
                .map_err(|it| Refusal::new(StatusCode::BAD_REQUEST, it))?;
            let from_node = packet.source().is_loopback() || own.contains(&packet.source());
            let socket_lb = balanced.explain(&found, from_node).map(|(_, json)| json);
            let xdp = balanced
                .xdp
                .explain(&found, from_node)
                .map(|(_, json)| json);
            Ok(reply::json(&explain::to_json(
                &found,
                [socket_lb, xdp],
                false,
            )))
        };
        reply::aside(true, explain).await
    }

    fn health(&self) -> Response {
        let health = self.driver.health();
        reply::json(&json!({
            "waitingSeconds": health.waiting().unwrap_or_default().as_secs_f64(),
            "commits": health.commits(),
            "failures": health.failures(),
            "repairs": health.repairs(),
        }))
    }
}

async fn tell(problems: Vec<Problem>) -> Response {
    reply::aside(problems.len() > 100, || reply::json(&Problems { problems })).await
}

fn decode(id: &str) -> Result<String, Refusal> {
    let id = percent_decode_str(id)
        .decode_utf8()
        .ok()
        .filter(|id| !id.is_empty());
    let bad = || {
        Refusal::new(
            StatusCode::BAD_REQUEST,
            "the id in the path is empty, or not UTF-8",
        )
    };
    id.map(Into::into).ok_or_else(bad)
}

fn put(id: String, service: Service) -> Result<Batch, Refusal> {
    if service.id() != id {
        return Err(Refusal::bad(
            "id",
            format_args!("the path has another: {}", OneLine(&id)),
        ));
    }
    Batch::new("", vec![service], &[], Rest::Stays)
}

fn replace_all(document: Document, force: bool) -> Result<Batch, Refusal> {
    match document.settings {
        Some(_) => Err(Refusal::bad(
            "settings",
            "they are given when the server starts",
        )),
        None => Batch::new("services", document.services, &[], Rest::Goes { force }),
    }
}

fn batch(Changes { put, delete }: Changes) -> Result<Batch, Refusal> {
    Batch::new(
        "put",
        put.unwrap_or_default(),
        &delete.unwrap_or_default(),
        Rest::Stays,
    )
}

fn packet(question: Question) -> Result<Packet, Refusal> {
    let bad = |field| move |cause| Refusal::bad(field, cause);
    let (from, port) = explain::source(&question.from).map_err(bad("from"))?;
    let (to, protocol) = explain::target(&question.to).map_err(bad("to"))?;
    let interface = question
        .interface
        .as_deref()
        .map(explain::interface)
        .transpose();
    let packet = port
        .into_iter()
        .fold(Packet::new(protocol, from, to), Packet::source_port);
    Ok(interface
        .map_err(bad("interface"))?
        .iter()
        .fold(packet, Packet::arriving_on))
}

fn unknown(path: &str) -> Response {
    let Some(operations) = description()["paths"][path].as_object() else {
        let error = "there is no such path; /v1/openapi.json lists them";
        return Refusal::new(StatusCode::NOT_FOUND, error).response();
    };
    let methods = operations.keys().filter(|key| *key != "parameters");
    let methods = Vec::from_iter(methods.map(|it| it.to_uppercase())).join(", ");
    let error = format!("{path} takes {methods}");
    let mut response = Refusal::new(StatusCode::METHOD_NOT_ALLOWED, error).response();
    (response.headers_mut()).extend(HeaderValue::try_from(methods).map(|it| (ALLOW, it)));
    response
}

/// With the format's own schemas, so that the two cannot disagree.
fn description() -> &'static Value {
    static WHOLE: OnceLock<Value> = OnceLock::new();
    WHOLE.get_or_init(|| {
        let parse = |text: &str| serde_json::from_str::<Value>(text).expect("a test reads it");
        let mut whole = parse(include_str!("openapi.json"));
        let mut format = parse(&format::SCHEMA.replace("#/$defs/", "#/components/schemas/"));
        for (name, schema) in format["$defs"].as_object_mut().into_iter().flatten() {
            whole["components"]["schemas"][name] = schema.take();
        }
        whole
    })
}
