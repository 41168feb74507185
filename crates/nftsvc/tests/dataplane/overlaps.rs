//! Frontends on the node that have a port in common with others.

use nftsvc::{Endpoint, Frontend, IpNet, IpVersion, Port, Protocol, Service, SourceTranslation};
use testkit::net::GATEWAY;

use crate::fixtures::{Case, commit, reached};

#[test]
fn a_node_port_has_no_say_at_an_address_where_it_is_not_served() {
    Case::each(|case| {
        let (client, pod, gateway) = (case.client(1), case.pod(2), case.either(GATEWAY));
        let everywhere = IpVersion::of(client).unspecified();
        let node_port = Port::tcp(80)
            .frontend(Frontend::node_port(30_000))
            .endpoint(Endpoint::local((case.pod(3), 80)));
        // An address that is not the node's but in the networks of node ports, and the reverse.
        for (to, frontend, networks) in [
            (
                case.public(1),
                Frontend::external_ip(case.public(1)),
                Some(IpNet::new_assert(everywhere, 0)),
            ),
            (gateway, Frontend::host_port(everywhere), None),
        ] {
            let range = Port::range(Protocol::Tcp, 30_000..=30_001)
                .frontend(frontend.source_translation(SourceTranslation::Keep))
                .endpoint(Endpoint::local((pod, 30_000)));
            let mut config = case.config.clone();
            if networks.is_some() {
                config = config.node_port_addresses(networks);
            }
            let mut dataplane = nftsvc::Dataplane::open(config).unwrap();
            dataplane.upsert(Service::new("both").ports([node_port.clone(), range]));
            drop(commit(&mut dataplane));
            assert_eq!(case.tcp(client, to, 30_000), reached(pod, 30_000, client));
        }
    });
}

#[test]
fn a_node_port_keeps_the_source_ranges_of_a_host_port_that_repeats_it() {
    Case::each(|case| {
        let (friend, node) = (case.client(1), case.either(testkit::net::NODE));
        let host_port = Frontend::host_port(IpVersion::of(node).unspecified());
        let port = Port::tcp(30_000)
            .frontend(Frontend::node_port(30_000))
            .frontend(host_port.sources(nftsvc::Sources::only([friend.into()])))
            .endpoint(Endpoint::local((case.pod(2), 80)));
        let _serving = case.serve(&[Service::new("web").port(port)]);
        let is_served = |from| case.tcp(from, node, 30_000).endpoint().is_some();
        assert_eq!([friend, case.client(2)].map(is_served), [true, false]);
    });
}
