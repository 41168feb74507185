//! A datapath that another daemon still holds.

use std::os::fd::BorrowedFd;
use std::sync::mpsc::{self, TryRecvError};
use std::time::{Duration, Instant};

use nftsvc::driver::Datapath;
use nftsvc::{Change, Config, Dataplane, Report};
use nftsvc_bpf::{Error, ErrorKind};

const LOOK: Duration = Duration::from_millis(20);

/// The daemon that we are to replace keeps its programs up to date until it stops. Then they are ours.
pub enum Successor<D> {
    /// With the time of the next look.
    Waiting(mpsc::Receiver<D>, Instant),
    Holding(D),
    GaveUp,
}

impl<D: Datapath + Send + 'static> Successor<D> {
    /// Each call of `open` waits for the lock for a while.
    pub fn open(open: impl Fn() -> Result<D, Error> + Send + 'static) -> anyhow::Result<Self> {
        match open() {
            Err(error) if error.kind() == ErrorKind::Busy => {
                tracing::warn!("{error}; we take over when it stops");
            }
            opened => return Ok(Self::Holding(opened?)),
        }
        let (sender, receiver) = mpsc::channel();
        crate::run::process::spawn("successor", move || {
            loop {
                match open() {
                    Ok(datapath) => break drop(sender.send(datapath)),
                    Err(error) if error.kind() == ErrorKind::Busy => {}
                    Err(error) => break tracing::error!("nftables serves everything: {error}"),
                }
            }
        })?;
        Ok(Self::Waiting(receiver, Instant::now()))
    }
}

impl<D: Datapath> Datapath for Successor<D> {
    fn prepare(&mut self, config: &Config) {
        if let Self::Holding(datapath) = self {
            datapath.prepare(config);
        }
    }

    fn withdraw(&mut self, changes: &[Change]) {
        if let Self::Holding(datapath) = self {
            datapath.withdraw(changes);
        }
    }

    fn publish(&mut self, dataplane: &Dataplane, report: Option<&Report>) {
        if let Self::Holding(datapath) = self {
            datapath.publish(dataplane, report);
        }
    }

    fn lease_renewed(&mut self, config: &Config) {
        if let Self::Holding(datapath) = self {
            datapath.lease_renewed(config);
        }
    }

    fn upkeep(&mut self, dataplane: &Dataplane) -> bool {
        match self {
            Self::Holding(datapath) => return datapath.upkeep(dataplane),
            Self::Waiting(receiver, look) => match receiver.try_recv() {
                Ok(datapath) => *self = Self::Holding(datapath),
                Err(TryRecvError::Empty) => *look = Instant::now() + LOOK,
                Err(TryRecvError::Disconnected) => *self = Self::GaveUp,
            },
            Self::GaveUp => {}
        }
        matches!(self, Self::Holding(_))
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        match self {
            Self::Holding(datapath) => datapath.descriptors(),
            _ => Vec::new(),
        }
    }

    fn next_upkeep(&self) -> Option<Instant> {
        match self {
            Self::Holding(datapath) => datapath.next_upkeep(),
            Self::Waiting(_, look) => Some(*look),
            Self::GaveUp => None,
        }
    }
}
