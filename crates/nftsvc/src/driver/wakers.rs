//! One descriptor for all that can wake a driver.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

#[derive(Clone, Copy)]
pub(super) enum Source {
    /// The handles and the timer, which each turn looks at anyway.
    Own,
    Ruleset,
    Datapath,
}

pub(super) struct Wakers {
    all: OwnedFd,
    timer: OwnedFd,
    deadline: Option<Instant>,
}

impl Wakers {
    /// Also returns the handles' bell.
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        let all = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        // By their edges, so that neither has to be read.
        for own in [&bell, &timer] {
            let data = EventData::new_u64(Source::Own as u64);
            epoll::add(&all, own, data, EventFlags::IN | EventFlags::ET)?;
        }
        let wakers = Self {
            all,
            timer,
            deadline: None,
        };
        Ok((wakers, bell))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.all.as_fd()
    }

    /// It wakes us once, so that one whose work has to wait does not spin.
    pub fn arm(&self, descriptor: BorrowedFd<'_>, source: Source) {
        let data = EventData::new_u64(source as u64);
        let once = EventFlags::IN | EventFlags::ONESHOT;
        let armed = match epoll::modify(&self.all, descriptor, data, once) {
            Err(Errno::NOENT) => epoll::add(&self.all, descriptor, data, once),
            armed => armed,
        };
        if let Err(error) = armed {
            tracing::error!("cannot watch a descriptor, so its work waits for a sync: {error}");
        }
    }

    pub fn wake_at(&mut self, deadline: Instant) {
        let left = deadline.saturating_duration_since(Instant::now());
        if self.deadline.replace(deadline) != Some(deadline) || left.is_zero() {
            // Zero would stop the timer.
            let left = left.max(Duration::from_nanos(1));
            let once = Itimerspec {
                it_interval: Timespec::default(),
                it_value: left.try_into().unwrap_or_default(),
            };
            // It fails only for a time that is not valid.
            _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
        }
    }

    /// Takes the news, and says for each [`Source`] whether it had any.
    pub fn take(&self, blocks: bool) -> [bool; 3] {
        let (mut heard, at_once) = ([false; 3], Timespec::default());
        let mut timeout = (!blocks).then_some(&at_once);
        loop {
            let mut room = [const { MaybeUninit::uninit() }; 16];
            // Only a signal can fail it, which is a turn without news.
            let (events, spare) = epoll::wait(&self.all, &mut room, timeout).unwrap_or_default();
            (events.iter()).for_each(|it| heard[{ it.data }.u64() as usize] = true);
            if events.is_empty() || !spare.is_empty() {
                return heard;
            }
            timeout = Some(&at_once);
        }
    }
}
