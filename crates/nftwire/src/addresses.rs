//! The addresses of a namespace's interfaces.

use std::io;
use std::net::IpAddr;

use crate::error::{Error, ErrorKind, Result};
use crate::netlink::{Socket, flag};
use crate::value::Plain;

const HEADER_LEN: usize = size_of::<libc::ifaddrmsg>();
const ATTEMPTS: usize = 16;

/// The addresses of all interfaces, sorted and without duplicates.
pub(crate) fn local(socket: &mut Socket) -> Result<Vec<IpAddr>> {
    let failed = |error: io::Error| Error::os("list the local addresses", error);
    for _ in 0..ATTEMPTS {
        let mut addresses = Vec::new();
        let listed = socket.query(
            libc::RTM_GETADDR,
            flag::DUMP,
            &[0; HEADER_LEN],
            |_| {},
            |message| {
                // On a point-to-point link, IFA_ADDRESS is the peer's.
                let attributes = message.attributes(HEADER_LEN);
                let address = attributes
                    .get(libc::IFA_LOCAL)
                    .or_else(|| attributes.get(libc::IFA_ADDRESS));
                let is_ip = message.payload.first().is_some_and(|&family| {
                    [libc::AF_INET, libc::AF_INET6].contains(&family.into())
                });
                addresses.extend(address.filter(|_| is_ip).and_then(IpAddr::read));
            },
        );
        listed.map_err(failed)?;
        if !socket.take_disturbed() {
            addresses.sort_unstable();
            addresses.dedup();
            return Ok(addresses);
        }
    }
    Err(Error::new(
        ErrorKind::Conflict,
        "cannot list the local addresses: they keep changing",
    ))
}
