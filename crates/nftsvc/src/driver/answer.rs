//! What comes back from a driver.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::Error;

/// The result of a call on a [`Handle`](super::Handle): [`wait`](Self::wait) for it, or `.await` it on
/// any runtime. The call is carried out even if this is dropped.
#[derive(Debug)]
pub struct Answer<T>(oneshot::AsyncReceiver<Result<T, Failure>>);

pub(super) type Reply<T> = oneshot::Sender<Result<T, Failure>>;

impl<T> Answer<T> {
    pub(super) fn new() -> (Reply<T>, Self) {
        let (reply, answer) = oneshot::async_channel();
        (reply, Self(answer))
    }

    /// Blocks until the result is there. On the driver's own thread that is for ever.
    ///
    /// # Errors
    ///
    /// If the commit failed, or the driver has stopped.
    pub fn wait(mut self) -> Result<T, Failure> {
        let waker = Arc::new(Unpark(std::thread::current())).into();
        loop {
            match Pin::new(&mut self).poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(result) => return result,
                Poll::Pending => std::thread::park(),
            }
        }
    }
}

struct Unpark(std::thread::Thread);

impl std::task::Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl<T> Future for Answer<T> {
    type Output = Result<T, Failure>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let received = Pin::new(&mut self.0).poll(context);
        received.map(|it| it.unwrap_or_else(|_| Err(Failure::STOPPED)))
    }
}

/// Why there is no result: a commit failed, or the driver has stopped.
#[derive(Clone, Debug)]
pub struct Failure {
    pub(super) error: Option<Arc<Error>>,
    pub(super) is_pending: bool,
}

impl Failure {
    const STOPPED: Self = Self {
        error: None,
        is_pending: false,
    };

    /// That of the commit, if there was one.
    pub fn error(&self) -> Option<&Error> {
        self.error.as_deref()
    }

    /// Whether the driver keeps the change and tries again, until the kernel has it or a later change
    /// replaces it. If not, the driver has stopped.
    pub fn is_pending(&self) -> bool {
        self.is_pending
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.error {
            Some(error) => error.fmt(f),
            None => f.write_str("the driver has stopped"),
        }
    }
}

impl std::error::Error for Failure {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error()?.source()
    }
}
