//! A stand-alone TCP load balancer on tokio, with weights and health checks. The kernel carries the
//! traffic, and this program only says where to.
//!
//! ```sh
//! cargo build --example balancer
//! sudo target/debug/examples/balancer 192.0.2.1:80 10.0.0.1:8080=3 10.0.0.2:8080
//! ```
//!
//! It changes the rules of the network namespace that it runs in, which must forward packets. They
//! outlive it, so a restart loses no connection; `nftsvc cleanup --table balancer` removes them.

use std::error::Error;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use nftsvc::driver::Driver;
use nftsvc::{Config, Dataplane, Endpoint, Frontend, Port, Service};
use tokio::net::TcpStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

const USAGE: &str = "usage: balancer ADDRESS:PORT BACKEND:PORT[=WEIGHT]...";
const CHECK_PERIOD: Duration = Duration::from_millis(250);
const CHECK_TIMEOUT: Duration = Duration::from_secs(1);
/// So many checks in a row must disagree with a backend's state before that changes.
const CHECKS_TO_TURN: u32 = 2;

struct Backend {
    address: SocketAddr,
    weight: u16,
    /// Unknown until its first check.
    is_up: Option<bool>,
}

fn address(word: &str) -> Result<SocketAddr, String> {
    word.parse()
        .map_err(|_| format!("{word:?} is not ADDRESS:PORT"))
}

fn backend(word: &str) -> Result<Backend, String> {
    let (place, weight) = word.split_once('=').unwrap_or((word, "1"));
    let bad_weight = |_| format!("the weight in {word:?} is not from 0 to 65535");
    Ok(Backend {
        address: address(place)?,
        weight: weight.parse().map_err(bad_weight)?,
        is_up: None,
    })
}

/// Tells of the first verdict, and of each turn.
async fn check(index: usize, address: SocketAddr, verdicts: mpsc::Sender<(usize, bool)>) {
    let (mut state, mut against) = (None, 0);
    loop {
        let connected = timeout(CHECK_TIMEOUT, TcpStream::connect(address)).await;
        let is_up = matches!(connected, Ok(Ok(_)));
        drop(connected);
        against = if state == Some(is_up) { 0 } else { against + 1 };
        if state.is_none() || against == CHECKS_TO_TURN {
            (state, against) = (Some(is_up), 0);
            _ = verdicts.send((index, is_up)).await;
        }
        sleep(CHECK_PERIOD).await;
    }
}

async fn balance() -> Result<(), Box<dyn Error>> {
    let words = Vec::from_iter(std::env::args_os().map(|it| it.to_string_lossy().into_owned()));
    let [_, front, _, ..] = &words[..] else {
        return Err(USAGE.into());
    };
    let front = address(front)?;
    let backends = words[2..].iter().map(|word| backend(word));
    let mut backends = backends.collect::<Result<Vec<_>, _>>()?;

    // The driver commits, retries and repairs on a thread of its own.
    let dataplane = Dataplane::open(Config::new().table_name("balancer"))?;
    let driver = Driver::new(dataplane)?.spawn()?;

    let (sender, mut verdicts) = mpsc::channel(16);
    for (index, backend) in backends.iter().enumerate() {
        tokio::spawn(check(index, backend.address, sender.clone()));
    }
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    loop {
        tokio::select! {
            Some((index, is_up)) = verdicts.recv() => backends[index].is_up = Some(is_up),
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
        // Until all have been checked, the rules of an earlier run know better.
        if backends.iter().any(|backend| backend.is_up.is_none()) {
            continue;
        }
        let up = || backends.iter().filter(|it| it.is_up == Some(true));
        let port = Port::tcp(front.port())
            .frontend(Frontend::load_balancer(front.ip()))
            .endpoints(up().map(|it| Endpoint::remote(it.address).weight(it.weight)));
        match driver.replace_all([Service::new("tcp").port(port)]).await {
            Ok(problems) => {
                problems.iter().for_each(|problem| eprintln!("{problem}"));
                println!("up: {:?}", Vec::from_iter(up().map(|it| it.address)));
            }
            Err(failure) if failure.is_pending() => eprintln!("trying again: {failure}"),
            Err(failure) => return Err(failure.into()),
        }
    }
    Ok(driver.stop().await?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let result = balance().await.inspect_err(|it| eprintln!("error: {it}"));
    ExitCode::from(u8::from(result.is_err()))
}
