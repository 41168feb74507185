//! The cgroup programs. `./build` compiles them into `socket-lb.o`, which the crate embeds.
//!
//! They never refuse a call: whatever they do not rewrite goes on to nftables. Nothing is linked
//! in, so every function must be inlined and none may panic.

#![no_std]

mod kernel;
#[path = "../src/layout.rs"]
mod layout;

use kernel::*;
use layout::{Address, Entry, InterfaceName, Ip, PodAddress, Settings, Slot, hairpin_bits};

const PROCEED: i32 = 1;

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 18] = *b"MIT OR Apache-2.0\0";

#[unsafe(no_mangle)]
#[unsafe(link_section = ".rodata")]
static SETTINGS: Settings = Settings {
    home: 0,
    fingerprint: 0,
    pods: 0,
};

macro_rules! setting {
    ($field:ident) => {
        // SAFETY: it is a static. The read is volatile because the loader sets the value.
        unsafe { (&raw const SETTINGS.$field).read_volatile() }
    };
}

/// What a socket remembers of its last `connect` to a frontend.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Note {
    frontend: Address,
    /// Has no port unless the call was rewritten.
    endpoint: Address,
    /// Of the program that wrote the note.
    fingerprint: u64,
    /// Has a namespace if `learn_source` is to record this socket's address.
    unknown_pod: Pod,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pod {
    namespace: u64,
    is_v4: u64,
}

#[repr(C)]
pub struct Prefix {
    length: u32,
    address: PodAddress,
}

map! {
    /// The loader sets the size.
    ENDPOINTS: HASH<Slot, Entry>, 1, ALLOCATE_ON_USE
}
map! {
    /// The sources that nftables does not masquerade at cluster IPs.
    POD_NETWORKS: TRIE<Prefix, u8>, 1024, ALLOCATE_ON_USE
}
map! {
    /// The address from which each pod reaches cluster IPs.
    POD_SOURCES: LRU_HASH<Pod, Ip>, 4096, 0
}
map! {
    /// The pods that have only one interface, by their address.
    POD_INTERFACES: HASH<Ip, InterfaceName>, 4096, 0
}
map! {
    /// Freed with the socket, so it never fills up.
    NOTES: SOCKET_STORAGE<i32, Note>, 0, ALLOCATE_ON_USE
}
map! {
    /// When the endpoints stop being trusted, or 0 for never.
    DEADLINE: ARRAY<u32, u64>, 1, 0
}

macro_rules! program {
    ($section:literal, $name:ident($context:ty) = $body:expr) => {
        #[unsafe(no_mangle)]
        #[unsafe(link_section = $section)]
        extern "C" fn $name(context: *mut u8) -> i32 {
            // SAFETY: the kernel passes the structure that belongs to the section.
            $body(unsafe { &mut *context.cast::<$context>() });
            PROCEED
        }
    };
}

program!("cgroup/connect4", nftsvc_connect4(Call) = connect::<false>);
program!("cgroup/connect6", nftsvc_connect6(Call) = connect::<true>);
program!("cgroup/getpeername4", nftsvc_peer4(Call) = peer::<false>);
program!("cgroup/getpeername6", nftsvc_peer6(Call) = peer::<true>);
program!("sockops", nftsvc_pods(Event) = learn_source);

#[inline(always)]
fn connect<const V6: bool>(call: &mut Call) -> Option<()> {
    require(call.protocol.get() == TCP)?;
    let socket = call.socket;
    // A socket can connect again. But while programs are being replaced both run, and the second
    // must keep the note that the first has just written.
    if let Some(note) = NOTES.of(socket, false)
        && note.fingerprint == setting!(fingerprint)
    {
        note.endpoint.port = 0;
        note.unknown_pod.namespace = 0;
    }
    // A source that the caller chose may need the masquerade.
    require(socket.device.get() == 0 && !socket.has_source::<V6>())?;

    let namespace = call.namespace();
    let at_home = namespace == setting!(home);
    let frontend = call.address::<V6>();
    let is_localhost = is_localhost(&frontend.ip);
    require(at_home || (setting!(pods) != 0 && !is_localhost))?;

    let mut first = entry(&frontend, 0);
    if first.is_none() && is_localhost {
        // A lookup can miss an element that is being replaced, and nftables cannot step in here.
        first = entry(&frontend, 0);
    }
    let first = first?;
    let deadline = DEADLINE.get(&0)?;
    require(deadline == 0 || now() < deadline)?;
    if at_home {
        // The node serves this address itself, as a node-local DNS cache does.
        let listener = call.listener(&frontend);
        require(!listener.is_some_and(|has_address| has_address || is_localhost))?;
    } else {
        let source = unmasqueraded_source(socket, namespace, &frontend, first.hairpins)?;
        // The pod may have gained an interface since the loader looked.
        require(call.bind_to(&POD_INTERFACES.get(&source)?))?;
    }

    let endpoint = match ((random() as u64 * first.count as u64) >> 32) as u32 {
        0 => first.endpoint,
        // The slot is missing only if the list has shrunk since we read its length.
        index => entry(&frontend, index).unwrap_or(first).endpoint,
    };
    let note = NOTES.of(socket, true)?;
    note.frontend = frontend;
    note.endpoint = endpoint;
    note.fingerprint = setting!(fingerprint);
    call.set_address::<V6>(&endpoint);
    Some(())
}

/// This does not depend on the endpoint that is drawn, or nftables' second draw would skew the odds.
#[inline(always)]
fn unmasqueraded_source(
    socket: &Socket,
    namespace: u64,
    frontend: &Address,
    hairpins: u64,
) -> Option<Ip> {
    let is_v4 = is_v4(&frontend.ip) as u32;
    let pod = Pod {
        namespace,
        is_v4: is_v4 as u64,
    };
    let Some(ip) = POD_SOURCES.get(&pod) else {
        // The source is chosen after this hook, so the pod's first connection has to show it.
        let note = NOTES.of(socket, true)?;
        note.unknown_pod = pod;
        note.fingerprint = setting!(fingerprint);
        return None;
    };
    let bits = hairpin_bits(&ip);
    require(hairpins & bits != bits)?;
    POD_NETWORKS.get(&Prefix {
        length: 8 * size_of::<PodAddress>() as u32,
        address: PodAddress { is_v4, ip },
    })?;
    Some(ip)
}

#[inline(always)]
fn learn_source(event: &mut Event) -> Option<()> {
    require(event.kind.get() == TCP_CONNECT_CALLBACK)?;
    let socket = event.socket?;
    let pod = NOTES.of(socket, false)?.unknown_pod;
    require(pod.namespace != 0)?;
    let (v4, v6) = (socket.source::<false>(), socket.source::<true>());
    POD_SOURCES.insert(&pod, if pod.is_v4 != 0 { &v4 } else { &v6 });
    Some(())
}

#[inline(always)]
fn peer<const V6: bool>(call: &mut Call) -> Option<()> {
    let note = NOTES.of(call.socket, false)?;
    let (Address { ip, port }, noted) = (call.address::<V6>(), note.endpoint);
    let differences = (ip[0] ^ noted.ip[0]) | (ip[1] ^ noted.ip[1]) | (ip[2] ^ noted.ip[2]);
    require(differences | (ip[3] ^ noted.ip[3]) | (port ^ noted.port) == 0)?;
    call.set_address::<V6>(&note.frontend);
    Some(())
}

#[inline(always)]
fn entry(frontend: &Address, index: u32) -> Option<Entry> {
    let slot = Slot {
        frontend: *frontend,
        index,
    };
    let entry = ENDPOINTS.get(&slot)?;
    require(entry.seal == entry.seal_for(&slot))?;
    Some(entry)
}

#[inline(always)]
fn is_localhost(ip: &Ip) -> bool {
    if is_v4(ip) {
        ip[3] == u32::from_ne_bytes([127, 0, 0, 1])
    } else {
        ip[0] | ip[1] | ip[2] | (ip[3] ^ 1_u32.to_be()) == 0
    }
}

#[inline(always)]
fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}
