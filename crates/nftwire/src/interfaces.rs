//! The names and addresses of a namespace's interfaces.

use std::io;
use std::net::IpAddr;

use crate::error::{Error, ErrorKind, Result};
use crate::netlink::{Message, Socket, flag};
use crate::value::Plain;

const ATTEMPTS: usize = 16;

/// What `read` finds in a dump whose messages start with a `Header`. `ERESTART` if the interfaces
/// change during every attempt.
fn dump<Header, T>(
    socket: &mut Socket,
    kind: u16,
    read: impl Fn(Message<'_>) -> Option<T>,
) -> io::Result<Vec<T>> {
    for _ in 0..ATTEMPTS {
        let mut found = Vec::new();
        let header = vec![0; size_of::<Header>()];
        socket.query(
            kind,
            flag::DUMP,
            &header,
            |_| {},
            |message| found.extend(read(message)),
        )?;
        if !socket.take_disturbed() {
            return Ok(found);
        }
    }
    Err(io::Error::from_raw_os_error(libc::ERESTART))
}

/// The index and the name of each interface.
pub(crate) fn names(socket: &mut Socket) -> io::Result<Vec<(u32, String)>> {
    dump::<libc::ifinfomsg, _>(socket, libc::RTM_GETLINK, |message| {
        let index = u32::from_ne_bytes(*message.payload.get(4..)?.first_chunk()?);
        let name = message
            .attributes(size_of::<libc::ifinfomsg>())
            .str(libc::IFLA_IFNAME)?;
        Some((index, name.into()))
    })
}

/// The addresses of all interfaces, sorted and without duplicates.
pub(crate) fn addresses(socket: &mut Socket) -> Result<Vec<IpAddr>> {
    let listed = dump::<libc::ifaddrmsg, _>(socket, libc::RTM_GETADDR, |message| {
        // On a point-to-point link, IFA_ADDRESS is the peer's.
        let attributes = message.attributes(size_of::<libc::ifaddrmsg>());
        let address = attributes
            .get(libc::IFA_LOCAL)
            .or_else(|| attributes.get(libc::IFA_ADDRESS));
        let family = i32::from(*message.payload.first()?);
        address
            .filter(|_| [libc::AF_INET, libc::AF_INET6].contains(&family))
            .and_then(IpAddr::read)
    });
    let mut addresses = listed.map_err(|error| match error.raw_os_error() {
        Some(libc::ERESTART) => Error::new(
            ErrorKind::Conflict,
            "cannot list the local addresses: they keep changing",
        ),
        _ => Error::os("list the local addresses", error),
    })?;
    addresses.sort_unstable();
    addresses.dedup();
    Ok(addresses)
}
