//! The part of the kernel's BPF interface that the programs use, behind safe functions.

use core::ptr::null;

use crate::layout::{Address, InterfaceName, Ip};

pub const TCP: u32 = 6;
pub const TCP_CONNECT_CALLBACK: u32 = 3;

/// The third word of a mapped IPv4 address.
pub const MAPPED: u32 = 0xffff_u32.to_be();

/// Calls the helper with this number. The verifier checks the arguments when it loads a program.
macro_rules! helper {
    ($number:literal, fn($($type:ty),*) -> $result:ty $(, $argument:expr)*) => {
        // SAFETY: the kernel resolves a call to this address, and the signature is the helper's.
        unsafe { core::mem::transmute::<usize, extern "C" fn($($type),*) -> $result>($number)($($argument),*) }
    };
}
#[allow(unused_imports)]
pub(crate) use helper;

/// A word of a kernel structure. The verifier allows only whole accesses at fixed offsets, so the
/// compiler must not merge or split them.
#[repr(transparent)]
pub struct Word(u32);

impl Word {
    #[inline(always)]
    pub fn get(&self) -> u32 {
        // SAFETY: a reference is valid.
        unsafe { (&raw const self.0).read_volatile() }
    }

    #[inline(always)]
    fn set(&mut self, value: u32) {
        // SAFETY: a reference is valid.
        unsafe { (&raw mut self.0).write_volatile(value) }
    }
}

#[inline(always)]
fn read_ip<const V6: bool>(v4: &Word, v6: &[Word; 4]) -> Ip {
    if V6 {
        [v6[0].get(), v6[1].get(), v6[2].get(), v6[3].get()]
    } else {
        [0, 0, MAPPED, v4.get()]
    }
}

#[inline(always)]
pub fn is_v4(ip: &Ip) -> bool {
    ip[0] | ip[1] | (ip[2] ^ MAPPED) == 0
}

/// `struct bpf_sock_addr`: a call of `connect` or `getpeername`.
#[repr(C)]
pub struct Call {
    _user_family: u32,
    ip4: Word,
    ip6: [Word; 4],
    port: Word,
    _family_and_type: [u32; 2],
    pub protocol: Word,
    _message_source: [u32; 5],
    pub socket: &'static Socket,
}

impl Call {
    #[inline(always)]
    pub fn address<const V6: bool>(&self) -> Address {
        Address {
            ip: read_ip::<V6>(&self.ip4, &self.ip6),
            port: self.port.get(),
        }
    }

    #[inline(always)]
    pub fn set_address<const V6: bool>(&mut self, address: &Address) {
        if V6 {
            self.ip6[0].set(address.ip[0]);
            self.ip6[1].set(address.ip[1]);
            self.ip6[2].set(address.ip[2]);
            self.ip6[3].set(address.ip[3]);
        } else {
            self.ip4.set(address.ip[3]);
        }
        self.port.set(address.port);
    }

    /// The cookie of the socket's network namespace.
    #[inline(always)]
    pub fn namespace(&self) -> u64 {
        helper!(122, fn(&Self) -> u64, self)
    }

    /// Has the socket use only routes through this interface. Fails if there is none of that name.
    #[inline(always)]
    pub fn bind_to(&self, interface: &InterfaceName) -> bool {
        const SOL_SOCKET: u64 = 1;
        const SO_BINDTODEVICE: u64 = 25;
        helper!(
            49,
            fn(&Self, u64, u64, &InterfaceName, usize) -> i64,
            self,
            SOL_SOCKET,
            SO_BINDTODEVICE,
            interface,
            size_of::<InterfaceName>()
        ) == 0
    }

    /// If a socket of the caller's namespace listens for `address`: whether it is bound to that
    /// address and not to all.
    #[inline(always)]
    pub fn listener(&self, address: &Address) -> Option<bool> {
        let Address { ip, port } = *address;
        // `struct bpf_sock_tuple`, with no source.
        if is_v4(&ip) {
            self.look_up_socket::<false, _>(&[0, ip[3], port << 16])
        } else {
            self.look_up_socket::<true, _>(&[0, 0, 0, 0, ip[0], ip[1], ip[2], ip[3], port << 16])
        }
    }

    #[inline(always)]
    fn look_up_socket<const V6: bool, const N: usize>(&self, tuple: &[u32; N]) -> Option<bool> {
        const OWN_NAMESPACE: i64 = -1;
        let socket = helper!(
            84,
            fn(&Self, &[u32; N], usize, i64, u64) -> Option<&'static Socket>,
            self,
            tuple,
            4 * N,
            OWN_NAMESPACE,
            0
        )?;
        let has_address = socket.has_source::<V6>();
        helper!(86, fn(&Socket) -> i64, socket);
        Some(has_address)
    }
}

/// The beginning of `struct bpf_sock`.
#[repr(C)]
pub struct Socket {
    pub device: Word,
    _family_to_priority: [u32; 5],
    source4: Word,
    source6: [Word; 4],
}

impl Socket {
    #[inline(always)]
    pub fn source<const V6: bool>(&self) -> Ip {
        read_ip::<V6>(&self.source4, &self.source6)
    }

    #[inline(always)]
    pub fn has_source<const V6: bool>(&self) -> bool {
        let ip = self.source::<V6>();
        (if V6 {
            ip[0] | ip[1] | ip[2] | ip[3]
        } else {
            ip[3]
        }) != 0
    }
}

/// The beginning of `struct bpf_sock_ops`: an event in the life of a TCP socket.
#[repr(C)]
pub struct Event {
    pub kind: Word,
    _arguments_to_statistics: [u32; 45],
    pub socket: Option<&'static Socket>,
}

#[inline(always)]
pub fn random() -> u32 {
    helper!(7, fn() -> u32)
}

/// Nanoseconds of `CLOCK_MONOTONIC`.
#[inline(always)]
pub fn now() -> u64 {
    helper!(5, fn() -> u64)
}

/// A map, whose definition [`map!`] writes.
pub trait Map: Sized {
    type Key;
    type Value: Copy + 'static;

    #[inline(always)]
    fn get(&self, key: &Self::Key) -> Option<Self::Value> {
        let value = helper!(1, fn(&Self, &Self::Key) -> *const Self::Value, self, key);
        // SAFETY: it is null or an element, whose memory lasts while the program runs.
        unsafe { value.as_ref().copied() }
    }

    /// An element of an array, which others may write at any time.
    #[inline(always)]
    #[allow(dead_code)]
    fn at(&self, key: &Self::Key) -> Option<&'static mut Self::Value> {
        helper!(
            1,
            fn(&Self, &Self::Key) -> Option<&'static mut Self::Value>,
            self,
            key
        )
    }

    /// A failure is not reported: the next `get` finds nothing.
    #[inline(always)]
    fn insert(&self, key: &Self::Key, value: &Self::Value) {
        helper!(
            2,
            fn(&Self, &Self::Key, &Self::Value, u64) -> i64,
            self,
            key,
            value,
            0
        );
    }

    /// The value that a socket carries in a storage map. `create` makes one of zeros if need be.
    #[inline(always)]
    fn of(&self, socket: &Socket, create: bool) -> Option<&'static mut Self::Value> {
        helper!(
            107,
            fn(&Self, &Socket, *const u8, u64) -> Option<&'static mut Self::Value>,
            self,
            socket,
            null(),
            create as u64
        )
    }
}

pub const HASH: usize = 1;
pub const ARRAY: usize = 2;
pub const LRU_HASH: usize = 9;
pub const TRIE: usize = 11;
pub const SOCKET_STORAGE: usize = 24;
pub const ALLOCATE_ON_USE: usize = 1;

/// Defines a map as loaders expect it: a structure whose field types spell the parameters.
macro_rules! map {
    ($(#[$doc:meta])* $name:ident: $kind:ident<$key:ty, $value:ty>, $entries:expr, $flags:expr) => {
        #[repr(C)]
        #[allow(non_camel_case_types)]
        pub struct $name {
            r#type: *const [i32; $kind],
            key: *const $key,
            value: *const $value,
            max_entries: *const [i32; $entries],
            map_flags: *const [i32; $flags],
        }

        // SAFETY: the pointers are never followed.
        unsafe impl Sync for $name {}

        impl Map for $name {
            type Key = $key;
            type Value = $value;
        }

        $(#[$doc])*
        #[unsafe(no_mangle)]
        #[unsafe(link_section = ".maps")]
        // SAFETY: the pointers may be null.
        static $name: $name = unsafe { core::mem::zeroed() };
    };
}
pub(crate) use map;
