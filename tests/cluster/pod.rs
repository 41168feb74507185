//! The program of the cluster's own pods. `pod serve` answers each TCP or UDP request on port 8080 with its
//! host name and the client's address. Without `serve` it only stays alive.
//!
//! As a container's first process it ignores SIGTERM, and so serves until its grace period ends.

use std::io::{Read, Result, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::{env, thread};

fn answer(client: SocketAddr) -> String {
    let name = env::var("HOSTNAME").unwrap_or_default();
    format!("{name} {}", client.ip().to_canonical())
}

fn serve_stream(mut stream: TcpStream, client: SocketAddr) -> Result<()> {
    while stream.read(&mut [0; 64])? > 0 {
        stream.write_all(answer(client).as_bytes())?;
    }
    Ok(())
}

fn serve_datagrams(socket: UdpSocket) -> Result<()> {
    loop {
        let (_, client) = socket.recv_from(&mut [0; 64])?;
        socket.send_to(answer(client).as_bytes(), client)?;
    }
}

fn main() -> Result<()> {
    while env::args().nth(1).as_deref() != Some("serve") {
        thread::park();
    }
    let datagrams = UdpSocket::bind("[::]:8080")?;
    thread::spawn(|| serve_datagrams(datagrams));
    let listener = TcpListener::bind("[::]:8080")?;
    loop {
        let (stream, client) = listener.accept()?;
        thread::spawn(move || serve_stream(stream, client));
    }
}
