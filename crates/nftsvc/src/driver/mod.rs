//! The loop around a [`Dataplane`](crate::Dataplane), for programs that keep running.
//!
//! A [`Driver`] commits changes, tries again when that fails, repairs what others break, renews the
//! lease, keeps [second datapaths](Datapath) in step, and deletes stale flows on a thread of its own.
//! A [`Handle`] sends it changes from any thread or async runtime.
//!
//! ```no_run
//! use nftsvc::driver::Driver;
//! use nftsvc::{Config, Dataplane, Endpoint, Frontend, Port, Service};
//!
//! let handle = Driver::new(Dataplane::open(Config::new())?)?.spawn()?;
//! let port = Port::tcp(80)
//!     .frontend(Frontend::cluster_ip([10, 96, 0, 10]))
//!     .endpoint(Endpoint::local(([10, 244, 1, 5], 8080)));
//! for problem in handle.upsert(Service::new("web").port(port)).wait()? { // or `.await?`
//!     eprintln!("{problem}");
//! }
//! handle.stop().wait()?; // the rules stay
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod answer;
mod cleaner;
mod datapath;
mod handle;
mod health;
mod pace;
mod schedule;
mod turn;
mod wakers;

pub use answer::{Answer, Failure};
pub use datapath::Datapath;
pub use handle::Handle;
pub use health::Health;
pub use turn::{Driver, Hooks};

/// An error with its causes, for the log.
fn with_causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |it| it.source());
    Vec::from_iter(chain.map(ToString::to_string)).join(": ")
}
