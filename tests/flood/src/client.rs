//! Whole TCP connections, with both ends in one thread. Other flows are their first packet.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use flood::cluster::{self, PORT, RANGE_PORTS, SERVICES, TARGET_PORTS};
use flood::judge::Probe;
use socket2::{SockRef, Socket, Type};
use testkit::net::{self, Network, Outcome, Transport};

pub struct Client<'a> {
    network: &'a Network,
    endpoints: [TcpListener; 3],
    /// Where an untranslated connection ends up, by port.
    bystanders: HashMap<u16, TcpListener>,
    last_ports: HashMap<(IpAddr, SocketAddr), u16>,
}

impl<'a> Client<'a> {
    /// The thread must keep to one core, or [`Network::settle`] could overtake its packets.
    pub fn new(network: &'a Network) -> Self {
        // A million closed connections would overflow the conntrack table.
        testkit::sysctl("netfilter/nf_conntrack_tcp_timeout_close", "1");
        testkit::sysctl("netfilter/nf_conntrack_udp_timeout", "1");
        let listen = |port| {
            let listener = net::listen(port);
            listener.set_nonblocking(true).expect("non-blocking");
            listener
        };
        let node_ports = (0..SERVICES)
            .flat_map(|it| [cluster::node_port(it), cluster::host_port(it)])
            .map(|port| (port, listen(port)));
        Self {
            network,
            endpoints: network
                .pods
                .run(|| [TARGET_PORTS[0], TARGET_PORTS[1], RANGE_PORTS[0]].map(listen)),
            bystanders: node_ports
                .chain(
                    network
                        .outside
                        .run(|| [PORT, RANGE_PORTS[0], RANGE_PORTS[1]].map(|it| (it, listen(it)))),
                )
                .collect(),
            last_ports: HashMap::new(),
        }
    }

    /// A source that has not been to the probe's destination before, so conntrack knows neither.
    pub fn fresh_source(&mut self, probe: Probe) -> SocketAddr {
        const FIRST: u16 = 32_768;
        let last = self.last_ports.entry((probe.client, probe.destination()));
        let port = last.or_insert_with(|| fastrand::u16(..));
        *port = port.wrapping_add(1) | FIRST;
        (probe.client, *port).into()
    }

    /// Sends one SYN and, if it is answered, data both ways. `sent` runs when the SYN's fate is sealed.
    pub fn connect(&self, from: SocketAddr, probe: Probe, sent: impl FnOnce()) -> Outcome {
        let to = probe.destination();
        if probe.transport() != Transport::Tcp {
            let outcome = self.network.open(probe.transport(), from, to);
            sent();
            return outcome;
        }
        let socket = self
            .network
            .home(from.ip())
            .run(|| net::bind(from, Type::STREAM, None));
        let socket = socket.expect("a free port");
        socket.set_nonblocking(true).expect("non-blocking");
        let started = socket.connect(&to.into());
        let listeners = || self.endpoints.iter().chain(self.bystanders.get(&to.port()));
        let accepted = self.soon(|| listeners().find_map(|listener| listener.accept().ok()));
        sent();

        let Some((server, source)) = accepted else {
            let error = socket.take_error().expect("SO_ERROR").or(started.err());
            let refused = error.is_some_and(|error| error.kind() == ErrorKind::ConnectionRefused);
            return if refused {
                Outcome::Refused
            } else {
                Outcome::Dropped
            };
        };
        let endpoint = server.local_addr().expect("the endpoint");
        let endpoint = SocketAddr::new(endpoint.ip().to_canonical(), endpoint.port());
        match self.exchange(socket, server) {
            false => Outcome::Refused,
            true if endpoint == to => Outcome::Untranslated,
            true => Outcome::reached(endpoint, source.ip().to_canonical()),
        }
    }

    /// Whether a random number goes there and back. Resets then close both ends without TIME_WAIT.
    fn exchange(&self, client: Socket, server: TcpStream) -> bool {
        let client = TcpStream::from(client);
        server.set_nonblocking(true).expect("non-blocking");
        let token = fastrand::u64(..).to_ne_bytes();
        [(&client, &server), (&server, &client)]
            .into_iter()
            .all(|(mut from, mut to)| {
                SockRef::from(from)
                    .set_linger(Some(Duration::ZERO))
                    .expect("SO_LINGER");
                let mut received = [0; 8];
                from.write_all(&token).is_ok()
                    && self.soon(|| to.read(&mut received).ok()).is_some()
                    && received == token
            })
    }

    /// The kernel nearly always delivers a packet before the call that sent it returns.
    fn soon<T>(&self, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        look().or_else(|| {
            self.network.settle(|| ());
            look()
        })
    }
}
