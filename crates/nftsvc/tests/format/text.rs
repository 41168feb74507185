//! Values print and parse as text.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use nftsvc::*;

/// The spellings are promised, so they stand here.
#[track_caller]
fn assert_spelt<T: FromStr<Err = ParseError> + Display + Debug>(good: &str, bad: &str) {
    for text in good.split('|') {
        assert_eq!(text.parse::<T>().unwrap().to_string(), text);
    }
    for text in bad.split('|').chain(["", "é"]) {
        text.parse::<T>().unwrap_err();
    }
}

#[test]
fn each_value_parses_what_it_prints() {
    assert_spelt::<Protocol>("tcp|udp|sctp|any", "6");
    assert_spelt::<Policy>("cluster|local", "node");
    assert_spelt::<Readiness>("ready|draining|lingering|down", "up");
    assert_spelt::<Balancing>("random|flow-hash|source-hash", "hash");
    assert_spelt::<Forwarding>("nat|direct", "dsr");
    assert_spelt::<FrontendKind>(
        "cluster IP|load balancer|external IP|node port|host port",
        "port",
    );
    assert_spelt::<ProblemKind>(
        "invalid-service|conflict|idle-endpoint|repair-due",
        "invalid",
    );
    assert_spelt::<Masquerade>("mark:0|mark:14|sets", "mark:|mark:256");
    assert_spelt::<Sources>("any|none|10.0.0.0/8,fd00::/64", "10.0.0.0/8,|10.0.0.0/33");
    assert_spelt::<Pods>(
        "unknown|fd00::/64|interface:br0|interface-prefix:veth",
        "br0",
    );
    assert_spelt::<SourceTranslation>(
        "automatic|keep|masquerade|masquerade-from:none|masquerade-from:fd00::/64|192.0.2.1|fd00::1",
        "masquerade-from:|192.0.2.0/24",
    );
    assert_spelt::<Destination>(
        "10.96.0.1:443/tcp|[::]:5000-5999/udp|192.0.2.1:0/any",
        "10.96.0.1:443|10.96.0.1:9-8/tcp|192.0.2.1:1/any",
    );
}
