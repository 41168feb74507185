//! The socket, and the system calls that neli does not offer.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

pub(crate) use neli::consts::socket::NlFamily as Protocol;
use neli::{consts::socket::Msg, socket::NlSocket, utils::Groups};

use super::{Message, Writer, flag, messages};

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";
/// The kernel fills at most 32 KiB of a dump at a time, and one message can have 64 KiB.
const RECEIVE_LEN: usize = 128 << 10;
/// The room for each reply in [`Socket::receive_many`].
const SLOT_LEN: usize = 2 << 10;
const SLOTS: usize = RECEIVE_LEN / SLOT_LEN;

fn check(status: libc::c_int) -> io::Result<usize> {
    usize::try_from(status).map_err(|_| io::Error::last_os_error())
}

fn uninterrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// A network namespace in which to open sockets. Without `/proc` it is the calling thread's.
#[derive(Clone, Debug)]
pub(crate) struct Namespace(Option<Arc<File>>);

impl Namespace {
    pub fn current() -> Self {
        Self(File::open(OWN_NAMESPACE).ok().map(Arc::new))
    }

    pub fn from_fd(namespace: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self(Some(Arc::new(namespace.try_clone_to_owned()?.into()))))
    }

    /// Needs CAP_SYS_ADMIN only if the calling thread is in another namespace.
    pub fn socket(&self, protocol: Protocol) -> io::Result<Socket> {
        let Some(target) = &self.0 else {
            return Socket::open(protocol);
        };
        let home = File::open(OWN_NAMESPACE)?;
        let identity = |file: &File| file.metadata().map(|data| (data.dev(), data.ino()));
        if identity(&home)? == identity(target)? {
            return Socket::open(protocol);
        }
        // SAFETY: the call takes no pointer, and the descriptor is open.
        let enter =
            |file: &File| check(unsafe { libc::setns(file.as_raw_fd(), libc::CLONE_NEWNET) });
        // Enter our own namespace first. If that is refused, we could not have returned from the
        // other one.
        enter(&home)?;
        enter(target)?;
        let socket = Socket::open(protocol);
        enter(&home)?;
        socket
    }
}

/// The kernel answers a request while it is sent, and continues a dump while it is received. So
/// nothing here waits: an empty queue means that no more is coming.
pub(crate) struct Socket {
    socket: NlSocket,
    port: u32,
    sequence: u32,
    send_limit: usize,
    received: Vec<u8>,
    disturbed: bool,
}

impl Socket {
    fn open(protocol: Protocol) -> io::Result<Self> {
        let socket = NlSocket::connect(protocol, None, Groups::empty())?;
        // SAFETY: the call takes no pointer, and the descriptor is open.
        check(unsafe { libc::fcntl(socket.as_raw_fd(), libc::F_SETFD, libc::FD_CLOEXEC) })?;
        socket.enable_ext_ack(true)?;
        let port = socket.pid()?;
        let mut this = Self {
            socket,
            port,
            sequence: 0,
            send_limit: 0,
            received: Vec::new(),
            disturbed: false,
        };
        this.set_option(libc::SOL_NETLINK, libc::NETLINK_CAP_ACK, 1)?;
        this.send_limit = this.buffer_size(libc::SO_SNDBUF)?;
        Ok(this)
    }

    pub fn port(&self) -> u32 {
        self.port
    }

    /// Takes `count` sequence numbers, which may wrap around, and returns the first.
    pub fn sequences(&mut self, count: u32) -> u32 {
        let first = self.sequence;
        self.sequence = first.wrapping_add(count);
        first
    }

    pub fn set_membership(&self, group: u32, member: bool) -> io::Result<()> {
        let option = if member {
            libc::NETLINK_ADD_MEMBERSHIP
        } else {
            libc::NETLINK_DROP_MEMBERSHIP
        };
        self.set_option(libc::SOL_NETLINK, option, group as usize)
    }

    /// Has the kernel discard each datagram whose first message names this port.
    pub fn discard_from(&self, port: u32) -> io::Result<()> {
        let step = |code: u32, skip_if_false, k| libc::sock_filter {
            code: code as u16,
            jt: 0,
            jf: skip_if_false,
            k,
        };
        let at = std::mem::offset_of!(libc::nlmsghdr, nlmsg_pid) as u32;
        let mut steps = [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, at),
            // A filter reads words as big-endian.
            step(libc::BPF_JMP | libc::BPF_JEQ, 1, port.to_be()),
            step(libc::BPF_RET, 0, 0),
            step(libc::BPF_RET, 0, u32::MAX),
        ];
        let program = libc::sock_fprog {
            len: steps.len() as u16,
            filter: steps.as_mut_ptr(),
        };
        self.set_raw_option(libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)
    }

    /// Asks for a receive buffer of `size` bytes, and returns what the kernel granted.
    pub fn grow_receive_buffer(&self, size: usize) -> io::Result<usize> {
        self.grow(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF, size)
    }

    /// The size of the send buffer, which bounds a datagram.
    pub fn send_limit(&self) -> usize {
        self.send_limit
    }

    /// Sends one datagram, and grows the send buffer for it as far as allowed.
    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        let needed = bytes.len() + 32;
        if needed > self.send_limit {
            self.send_limit = self.grow(libc::SO_SNDBUFFORCE, libc::SO_SNDBUF, needed)?;
        }
        uninterrupted(|| self.socket.send(bytes, Msg::empty())).map(drop)
    }

    /// The next datagram, if one is waiting. `ENOBUFS` says, once, that some were lost.
    pub fn receive(&mut self) -> io::Result<Option<&[u8]>> {
        self.received.resize(RECEIVE_LEN, 0);
        match uninterrupted(|| {
            self.socket
                .recv(&mut self.received, Msg::DONTWAIT | Msg::TRUNC)
        }) {
            Ok((len, _)) => Ok(Some(
                self.received.get(..len).ok_or(io::ErrorKind::InvalidData)?,
            )),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Hands all waiting messages to `each`, with few system calls. Each must be under 2 KiB.
    pub fn receive_many(&mut self, mut each: impl FnMut(Message<'_>)) -> io::Result<()> {
        self.received.resize(RECEIVE_LEN, 0);
        loop {
            // SAFETY: both are plain C structures, for which zero is a valid value.
            let (mut vectors, mut headers): ([libc::iovec; SLOTS], [libc::mmsghdr; SLOTS]) =
                unsafe { std::mem::zeroed() };
            let slots = self.received.chunks_exact_mut(SLOT_LEN);
            for ((slot, vector), header) in slots.zip(&mut vectors).zip(&mut headers) {
                *vector = libc::iovec {
                    iov_base: slot.as_mut_ptr().cast(),
                    iov_len: SLOT_LEN,
                };
                header.msg_hdr.msg_iov = vector;
                header.msg_hdr.msg_iovlen = 1;
            }
            let (fd, flags) = (
                self.socket.as_raw_fd(),
                libc::MSG_DONTWAIT | libc::MSG_TRUNC,
            );
            // SAFETY: each header points to one vector, and that to its own slot of the buffer.
            // All of them outlive the call.
            let count = match uninterrupted(|| unsafe {
                check(libc::recvmmsg(
                    fd,
                    headers.as_mut_ptr(),
                    SLOTS as _,
                    flags as _,
                    std::ptr::null_mut(),
                ))
            }) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
                result => result?,
            };
            for (slot, header) in self
                .received
                .chunks_exact(SLOT_LEN)
                .zip(&headers)
                .take(count)
            {
                let datagram = slot
                    .get(..header.msg_len as usize)
                    .ok_or(io::ErrorKind::InvalidData)?;
                messages(datagram).for_each(&mut each);
            }
            if count < SLOTS {
                return Ok(());
            }
        }
    }

    /// Whether, since the last call, the kernel's state changed in the middle of a dump.
    pub fn take_disturbed(&mut self) -> bool {
        std::mem::take(&mut self.disturbed)
    }

    /// Throws away what is waiting, so that the next request starts afresh.
    pub fn drain(&mut self) {
        loop {
            match self.receive() {
                Ok(Some(_)) => {}
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {}
                _ => return,
            }
        }
    }

    /// Sends one request, a dump if `flags` say so, and streams its replies to `each`.
    pub fn query(
        &mut self,
        kind: u16,
        flags: u16,
        header: &[u8],
        attributes: impl FnOnce(&mut Writer),
        mut each: impl FnMut(Message<'_>),
    ) -> io::Result<()> {
        let sequence = self.sequences(1);
        let mut request = Writer::default();
        let ack = if flags & flag::DUMP == flag::DUMP {
            0
        } else {
            flag::ACK
        };
        let start = request.begin_message(kind, flags | ack, sequence, header);
        attributes(&mut request);
        request.end_message(start);
        if request.overflowed() {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        self.send(request.bytes())?;
        let mut disturbed = false;
        let mut replies = || loop {
            let datagram = self.receive()?.ok_or(io::ErrorKind::UnexpectedEof)?;
            for message in messages(datagram).filter(|message| message.sequence == sequence) {
                disturbed |= message.flags & flag::DUMP_INTERRUPTED != 0;
                match message.outcome() {
                    Some(outcome) => return Ok(outcome?),
                    None => each(message),
                }
            }
        };
        let result = replies();
        self.disturbed |= disturbed;
        result.inspect_err(|_| self.drain())
    }

    fn grow(&self, forced: i32, plain: i32, size: usize) -> io::Result<usize> {
        if self.set_option(libc::SOL_SOCKET, forced, size).is_err() {
            self.set_option(libc::SOL_SOCKET, plain, size)?;
        }
        self.buffer_size(plain)
    }

    fn set_option(&self, level: i32, option: i32, value: usize) -> io::Result<()> {
        let value = libc::c_int::try_from(value).unwrap_or(libc::c_int::MAX);
        self.set_raw_option(level, option, &value)
    }

    fn set_raw_option<T>(&self, level: i32, option: i32, value: &T) -> io::Result<()> {
        let (fd, len) = (self.socket.as_raw_fd(), size_of::<T>() as libc::socklen_t);
        // SAFETY: the pointer and the length describe `value`, which the kernel only reads.
        check(unsafe { libc::setsockopt(fd, level, option, (&raw const *value).cast(), len) })
            .map(drop)
    }

    fn buffer_size(&self, option: i32) -> io::Result<usize> {
        let mut value: libc::c_int = 0;
        let (fd, mut len) = (
            self.socket.as_raw_fd(),
            size_of_val(&value) as libc::socklen_t,
        );
        // SAFETY: the pointer and the length describe `value`.
        check(unsafe {
            libc::getsockopt(
                fd,
                libc::SOL_SOCKET,
                option,
                (&raw mut value).cast(),
                &mut len,
            )
        })?;
        Ok(value as usize)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the socket closes its descriptor only when it is dropped.
        unsafe { BorrowedFd::borrow_raw(self.socket.as_raw_fd()) }
    }
}
