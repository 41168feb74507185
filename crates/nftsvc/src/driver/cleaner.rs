//! The thread that deletes stale flows, so that no commit waits for conntrack.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::with_causes;
use crate::{Cleaned, FlowCleanup};

pub(super) type Observer = Arc<dyn Fn(&Cleaned, Duration) + Send + Sync>;

#[derive(Default)]
pub(super) struct Cleaner {
    pub observer: Option<Observer>,
    thread: Option<(mpsc::Sender<FlowCleanup>, JoinHandle<()>)>,
    /// Dropping it ends the pauses between jobs.
    leisure: Option<mpsc::Sender<()>>,
}

impl Cleaner {
    /// The first job starts the thread.
    pub fn take(&mut self, job: FlowCleanup) {
        if job.is_empty() {
            return;
        }
        if self.thread.as_ref().is_none_or(|it| it.1.is_finished()) {
            let ((sender, jobs), observer) = (mpsc::channel(), self.observer.clone());
            let (leisure, hurry) = mpsc::channel();
            self.leisure = Some(leisure);
            let thread = thread::Builder::new().name("flows".into());
            match thread.spawn(move || work(&jobs, &hurry, observer)) {
                Ok(thread) => self.thread = Some((sender, thread)),
                // A commit that waits is better than a flow that stays.
                Err(_) => return run(job, self.observer.as_ref()),
            }
        }
        if let Some((sender, _)) = &self.thread {
            _ = sender.send(job);
        }
    }

    /// Waits for the jobs so far.
    pub fn finish(&mut self) {
        if let Some((sender, thread)) = self.thread.take() {
            drop((sender, self.leisure.take()));
            _ = thread.join();
        }
    }
}

/// Each job does the work of all before it.
fn work(
    jobs: &mpsc::Receiver<FlowCleanup>,
    hurry: &mpsc::Receiver<()>,
    observer: Option<Observer>,
) {
    while let Ok(job) = jobs.recv() {
        _ = hurry.recv_timeout(job.pause());
        run(jobs.try_iter().last().unwrap_or(job), observer.as_ref());
    }
}

fn run(job: FlowCleanup, observer: Option<&Observer>) {
    let start = Instant::now();
    match (job.run(), observer) {
        (Ok(cleaned), Some(observer)) => observer(&cleaned, start.elapsed()),
        (Ok(_), None) => {}
        (Err(error), _) => tracing::error!(
            "stale flows are left until the next sync: {}",
            with_causes(&error)
        ),
    }
}
