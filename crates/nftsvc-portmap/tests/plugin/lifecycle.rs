//! What the operations do to the kernel.

use std::io::ErrorKind;
use std::net::UdpSocket;

use serde_json::{Value, json};
use testkit::net::Transport;
use testkit::{ip, nft, sysctl};

use crate::host::{BRIDGE, CONTAINERS, Fate, HOST, Host, OUTSIDE};
use crate::runtime::{OURS, answer, call, command, mapped, mapping, network, with};

fn web(host: u16, port: u16) -> Value {
    let address = format!("10.88.1.{host}/16");
    network(&[&address], json!([mapping("tcp", "", port, 80)]))
}

#[test]
fn a_taken_port_fails_the_newcomer_whose_del_leaves_it_alone() {
    testkit::isolate();
    call("ADD", "owner", &web(2, 8080)).unwrap();
    let both = json!([mapping("tcp", "", 8079, 80), mapping("tcp", "", 8080, 80)]);
    let newcomer = network(&["10.88.1.3/16"], both);
    let message =
        "Service lab/late/eth0: host port 0.0.0.0:8080/tcp: Service lab/owner/eth0 has it";
    assert_eq!(call("ADD", "late", &newcomer), Err((100, message.into())));
    assert_eq!(call("DEL", "late", &newcomer), Ok(Value::Null));
    let elsewhere = with(web(2, 8080), &json!({"name": "other"}));
    assert_eq!(call("ADD", "owner", &elsewhere).unwrap_err().0, 100);
    call("DEL", "owner", &elsewhere).unwrap();
    let other_interface = &mut command(OURS, "DEL", "owner");
    answer(
        other_interface.env("CNI_IFNAME", "eth1"),
        &web(2, 8080).to_string(),
    )
    .unwrap();
    assert_eq!(mapped(), ["lab/owner/eth0 0.0.0.0:8080/tcp 10.88.1.2:80"]);

    // With nothing but the name, and again when the port has passed on.
    call(
        "DEL",
        "owner",
        &json!({"cniVersion": "1.1.0", "name": "lab"}),
    )
    .unwrap();
    call("ADD", "late", &web(3, 8080)).unwrap();
    call("DEL", "owner", &web(2, 8080)).unwrap();
    assert_eq!(mapped(), ["lab/late/eth0 0.0.0.0:8080/tcp 10.88.1.3:80"]);
}

#[test]
fn a_hundred_adds_at_once_all_succeed_and_so_do_their_dels() {
    testkit::isolate();
    let all = |operation: &str| {
        let run = |it| call(operation, &format!("c{it:03}"), &web(it, 8000 + it)).unwrap();
        std::thread::scope(|scope| (1..=100).for_each(|it| drop(scope.spawn(move || run(it)))));
    };
    all("ADD");
    let line = |it| {
        format!(
            "lab/c{it:03}/eth0 0.0.0.0:{}/tcp 10.88.1.{it}:80",
            8000 + it
        )
    };
    assert_eq!(mapped(), Vec::from_iter((1..=100).map(line)));
    all("DEL");
    assert_eq!(mapped(), [""; 0]);
}

#[test]
fn check_notices_what_is_missing_and_add_puts_it_back() {
    let _host = Host::new();
    let (id, addresses) = CONTAINERS[0];
    let wanted = network(&addresses, json!([mapping("tcp", "", 8080, 80)]));
    let unmapped = "lab/a/eth0: host port 0.0.0.0:8080/tcp is not mapped as configured";
    let other = network(&addresses, json!([mapping("tcp", "", 8080, 81)]));
    let damages: [(&dyn Fn(), _); 4] = [
        (&|| drop(nft("flush ruleset")), unmapped),
        (&|| drop(call("ADD", id, &other).unwrap()), unmapped),
        (
            &|| drop(nft("flush table ip6 nftsvc-portmap")),
            "lab/a/eth0: the table nftsvc-portmap has been changed",
        ),
        (
            &|| sysctl("ipv4/conf/cni0/route_localnet", "0"),
            "lab/a/eth0: route_localnet is off on the interface that leads to it",
        ),
    ];
    for (damage, message) in damages {
        damage();
        assert_eq!(call("CHECK", id, &wanted), Err((101, message.into())));
        call("ADD", id, &wanted).unwrap();
        assert_eq!(call("CHECK", id, &wanted), Ok(Value::Null));
    }
}

#[test]
fn gc_removes_the_unlisted_attachments_of_its_own_network() {
    testkit::isolate();
    let (name, long) = ("n".repeat(90), |end: &str| "f".repeat(63) + end);
    let on = |name: &str, port| with(web(2, port), &json!({"name": name}));
    call("ADD", &long("1"), &on(&name, 1)).unwrap();
    call("ADD", &long("2"), &on(&name, 2)).unwrap();
    call("ADD", &long("2"), &on(&name[1..], 3)).unwrap();
    let ports = || {
        Vec::from_iter(
            mapped()
                .iter()
                .map(|it| it.split(' ').nth(1).unwrap().to_owned()),
        )
    };
    let collect = |valid: Value| {
        let network =
            json!({"cniVersion": "1.1.0", "name": name, "cni.dev/valid-attachments": valid});
        call("GC", "", &network)
    };
    assert_eq!(
        collect(json!([{"containerID": long("1")}])).unwrap_err().0,
        7
    );
    assert_eq!(ports().len(), 3);
    collect(json!([{"containerID": long("1"), "ifname": "eth0"}])).unwrap();
    assert_eq!(ports(), ["0.0.0.0:3/tcp", "0.0.0.0:1/tcp"]);
    collect(Value::Null).unwrap();
    assert_eq!(ports(), ["0.0.0.0:3/tcp"]);
}

#[test]
fn status_says_whether_an_add_could_work_and_writes_nothing() {
    testkit::isolate();
    let network = json!({"cniVersion": "1.1.0", "name": "lab"});
    assert_eq!(call("STATUS", "", &network), Ok(Value::Null));
    assert_eq!(nft("list tables"), "");
    nft("add table ip nftsvc-portmap");
    let message = "table ip nftsvc-portmap was not made by nftsvc: it has no layout version";
    assert_eq!(call("STATUS", "", &network), Err((50, message.into())));
    assert_eq!(call("ADD", "a", &web(2, 80)), Err((102, message.into())));
    assert_eq!(call("DEL", "a", &web(2, 80)), Err((102, message.into())));
    assert_eq!(call("DEL", "without-ports", &network), Ok(Value::Null));
}

#[test]
fn a_udp_client_that_keeps_its_port_follows_the_mapping() {
    let host = Host::new();
    let dns = |addresses: &[&str]| network(addresses, json!([mapping("udp", "", 53, 80)]));
    // Without any table, the kernel would track no flow.
    call(
        "ADD",
        "other",
        &network(&CONTAINERS[2].1, json!([mapping("tcp", "", 1, 1)])),
    )
    .unwrap();
    let flows = [
        ("outside", HOST[0], OUTSIDE[0]),
        ("outside", HOST[1], OUTSIDE[1]),
        ("host", "127.0.0.1", BRIDGE[0]),
    ];
    let flows =
        flows.map(|(client, to, seen)| (host.connect(client, Transport::Udp, to, 53), seen));
    for (id, addresses) in &CONTAINERS[..2] {
        (flows.iter()).for_each(|(flow, _)| assert_eq!(host.exchange(flow), Fate::Refused));
        call("ADD", id, &dns(addresses)).unwrap();
        for (flow, seen) in &flows {
            assert_eq!(
                host.exchange(flow),
                Fate::Answered(id, 80, seen.parse().unwrap())
            );
        }
        call("DEL", id, &dns(addresses)).unwrap();
    }
}

#[test]
fn route_localnet_does_not_open_the_hosts_loopback_to_containers() {
    let host = Host::new();
    let (id, addresses) = CONTAINERS[0];
    call(
        "ADD",
        id,
        &network(&addresses, json!([mapping("udp", "127.0.0.1", 53, 80)])),
    )
    .unwrap();
    let private = UdpSocket::bind("127.0.0.1:9000").unwrap();
    private.set_nonblocking(true).unwrap();
    host.space("b").run(|| {
        sysctl("ipv4/conf/eth0/route_localnet", "1");
        ip(&format!(
            "address del 127.0.0.1/8 dev lo\nroute add 127.0.0.0/8 via {}",
            BRIDGE[0]
        ));
    });
    let send = |port| host.ask("b", Transport::Udp, "127.0.0.1", port);
    assert_eq!([send(53), send(9000)], [Fate::Lost; 2]);
    assert_eq!(
        private.recv(&mut [0]).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
    nft("flush ruleset");
    send(9000);
    assert_eq!(private.recv(&mut [0]).unwrap(), 1);
}
