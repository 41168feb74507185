//! Stops code at each of its socket calls, so that a test can fail the call or act before it.
//!
//! It is a seccomp filter that notifies the test, so the code needs no seam and may be a program.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};

const CALLS: [libc::c_long; 10] = [
    libc::SYS_socket,
    libc::SYS_bind,
    libc::SYS_getsockname,
    libc::SYS_getsockopt,
    libc::SYS_setsockopt,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
];

/// What becomes of a [`Call`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The kernel makes it.
    Proceed,
    /// It is not made, and fails with this error number.
    Fail(i32),
    /// It is not made, and returns 0.
    Ignore,
}

/// A system call that is waiting for its [`Answer`].
#[derive(Clone, Copy, Debug)]
pub struct Call {
    thread: u32,
    number: libc::c_long,
    arguments: [u64; 6],
}

impl Call {
    /// Whether it sends one datagram.
    pub fn sends(&self) -> bool {
        self.number == libc::SYS_sendto
    }

    /// Whether it sends one on a netlink socket.
    pub fn sends_netlink(&self) -> bool {
        let socket = std::fs::read_link(format!("/proc/{}/fd/{}", self.thread, self.arguments[0]));
        let sockets = std::fs::read_to_string(format!("/proc/{}/net/netlink", self.thread));
        let (Ok(socket), Ok(sockets)) = (socket, sockets) else {
            return false;
        };
        let mut inodes = sockets
            .lines()
            .filter_map(|it| it.split_whitespace().last());
        self.sends() && inodes.any(|inode| socket.as_os_str() == &*format!("socket:[{inode}]"))
    }

    /// Whether it receives.
    pub fn receives(&self) -> bool {
        [libc::SYS_recvfrom, libc::SYS_recvmsg, libc::SYS_recvmmsg].contains(&self.number)
    }

    /// Whether it makes a socket of this family.
    pub fn opens(&self, family: i32) -> bool {
        self.number == libc::SYS_socket && self.arguments[0] as i32 == family
    }

    /// Whether it binds a socket.
    pub fn binds(&self) -> bool {
        self.number == libc::SYS_bind
    }

    /// Whether it writes this option of `SOL_SOCKET`.
    pub fn sets(&self, option: i32) -> bool {
        let named = (self.arguments[1] as i32, self.arguments[2] as i32);
        self.number == libc::SYS_setsockopt && named == (libc::SOL_SOCKET, option)
    }

    /// A copy of the socket that it uses, if the caller is a thread of this process.
    pub fn socket(&self) -> Option<socket2::Socket> {
        if self.number == libc::SYS_socket || !self.is_ours() {
            return None;
        }
        // SAFETY: the socket's owner is stopped in a call on it.
        let socket = unsafe { BorrowedFd::borrow_raw(self.arguments[0] as RawFd) };
        Some(socket.try_clone_to_owned().expect("a descriptor").into())
    }

    /// Edits the netlink messages that it sends, each with its header, before the kernel sees them.
    pub fn rewrite(&self, edit: impl FnOnce(&mut [&mut [u8]])) {
        assert!(self.sends());
        let path = format!("/proc/{}/mem", self.thread);
        let memory = File::options().read(true).write(true).open(path);
        let (memory, start) = (memory.expect("the caller's memory"), self.arguments[1]);
        let mut bytes = vec![0; self.arguments[2] as usize];
        memory.read_exact_at(&mut bytes, start).expect("a buffer");
        let (mut rest, mut messages) = (&mut bytes[..], Vec::new());
        while let Some(&length) = rest.first_chunk() {
            let length = (u32::from_ne_bytes(length) as usize).next_multiple_of(4);
            messages.push(rest.split_off_mut(..length).expect("a whole message"));
        }
        edit(&mut messages);
        memory.write_all_at(&bytes, start).expect("a buffer");
    }

    /// Sends a signal to the program that makes it.
    pub fn signal(&self, signal: i32) {
        assert!(!self.is_ours(), "the test itself made the call");
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::kill(self.thread as i32, signal) }, 0);
    }

    fn is_ours(&self) -> bool {
        std::path::Path::new(&format!("/proc/self/task/{}", self.thread)).exists()
    }
}

/// Runs `work` on a new thread. This one answers the socket calls of that thread, and of the
/// threads and programs that it starts.
pub fn intercept<T: Send>(
    work: impl FnOnce() -> T + Send,
    mut answer: impl FnMut(Call) -> Answer,
) -> T {
    let (sender, receiver) = std::sync::mpsc::channel();
    let (finished, running) = io::pipe().expect("a pipe");
    std::thread::scope(|scope| {
        let worker = scope.spawn(move || {
            let _running = running;
            sender.send(install()).expect("the test is waiting");
            work()
        });
        // If `answer` panics this closes, which fails the waiting call.
        let listener = receiver.recv().expect("a seccomp filter");
        while let Some((id, call)) = next(&listener, &finished) {
            reply(&listener, id, answer(call));
        }
        let result = worker.join();
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Runs `work`, and edits each netlink message that it sends.
pub fn rewriting<T: Send>(work: impl FnOnce() -> T + Send, mut edit: impl FnMut(&mut [u8])) -> T {
    intercept(work, |call| {
        if call.sends_netlink() {
            call.rewrite(|messages| messages.iter_mut().for_each(|message| edit(message)));
        }
        Answer::Proceed
    })
}

/// Runs `work` on a kernel without the family, or without the chain type or expression of this
/// name in it. The requests ask for one that no kernel has, so the refusals are the kernel's own.
pub fn lacking<T: Send>(family: i32, name: &str, work: impl FnOnce() -> T + Send) -> T {
    let name = format!("{name}\0");
    // The whole of an attribute, and not the end of a chain's name.
    let length = (4 + name.len() as u16).to_ne_bytes();
    let is_it = |bytes: &[u8]| bytes.starts_with(&length) && bytes.ends_with(name.as_bytes());
    rewriting(work, |message| {
        if i32::from(message[16]) != family {
        } else if name == "family\0" {
            message[16] = 99;
        } else if let Some(at) = message.windows(4 + name.len()).position(is_it) {
            message[at + 4] = b'x';
        }
    })
}

fn install() -> OwnedFd {
    let step = |code: u32, k: u32, jt: usize| libc::sock_filter {
        code: code as u16,
        jt: jt as u8,
        jf: 0,
        k,
    };
    let mut filter = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for (index, number) in CALLS.into_iter().enumerate() {
        filter.push(step(BPF_JMP | BPF_JEQ, number as u32, CALLS.len() - index));
    }
    filter.push(step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    filter.push(step(BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0));
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    let (mode, flags) = (
        libc::SECCOMP_SET_MODE_FILTER,
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
    );
    // SAFETY: the kernel copies the program during the call.
    let listener = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) };
    assert!(listener >= 0, "seccomp: {}", io::Error::last_os_error());
    // SAFETY: the descriptor is new.
    unsafe { OwnedFd::from_raw_fd(listener as RawFd) }
}

fn next(listener: &OwnedFd, finished: &io::PipeReader) -> Option<(u64, Call)> {
    loop {
        let mut waiting = [listener.as_raw_fd(), finished.as_raw_fd()].map(|fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        });
        // SAFETY: the pointer and the count describe the array.
        unsafe { libc::poll(waiting.as_mut_ptr(), 2, -1) };
        if waiting[1].revents != 0 {
            return None;
        }
        // SAFETY: it is a plain C structure, which the kernel wants zeroed.
        let mut note: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        let request = libc::SECCOMP_IOCTL_NOTIF_RECV;
        // SAFETY: the request fills that structure. It fails if the caller has been killed.
        let take = || unsafe { libc::ioctl(listener.as_raw_fd(), request, &raw mut note) };
        if (waiting[0].revents & libc::POLLIN != 0).then(take) == Some(0) {
            let call = Call {
                thread: note.pid,
                number: note.data.nr.into(),
                arguments: note.data.args,
            };
            return Some((note.id, call));
        }
    }
}

fn reply(listener: &OwnedFd, id: u64, answer: Answer) {
    let (error, flags) = match answer {
        Answer::Proceed => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        Answer::Fail(errno) => (-errno, 0),
        Answer::Ignore => (0, 0),
    };
    let reply = libc::seccomp_notif_resp {
        id,
        val: 0,
        error,
        flags,
    };
    let request = libc::SECCOMP_IOCTL_NOTIF_SEND;
    // SAFETY: the request reads that structure. It fails if the caller has been killed.
    unsafe { libc::ioctl(listener.as_raw_fd(), request, &raw const reply) };
}
