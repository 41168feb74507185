//! Files of each version of the format. Every later release must read them, so they are never edited.

use nftsvc::format::Document;
use nftsvc::{Endpoint, Frontend, Port, Service};
use serde_json::Value;

use crate::{read, written};

const EVERYTHING: &str = include_str!("version-1/everything.json");

#[test]
fn the_least_file_has_the_defaults() {
    let pod = |last: u8| Endpoint::unplaced(([10, 128, 0, last], 8080));
    let port = Port::tcp(80).frontend(Frontend::cluster_ip([10, 96, 0, 1]));
    let web = Service::new("shop/web").port(port.endpoints([pod(2).weight(3), pod(3)]));
    assert_eq!(read(include_str!("version-1/least.json")), Ok(web));
}

#[test]
fn no_field_of_a_file_is_lost() {
    let document: Document = read(EVERYTHING).unwrap();
    assert_eq!(written(&document), read::<Value>(EVERYTHING).unwrap());
}

/// Later releases may add fields to these.
#[test]
fn routes_and_problems_keep_their_fields() {
    let document: Document = read(EVERYTHING).unwrap();
    let compiled = nftsvc::compile(&document.settings.unwrap(), document.services).unwrap();
    let promised: Value = read(include_str!("version-1/results.json")).unwrap();
    for (name, found) in [
        ("routes", written(&compiled.routes())),
        ("problems", written(&compiled.problems())),
    ] {
        let [promised, found] = [&promised[name], &found].map(|it| it.as_array().unwrap());
        assert_eq!(promised.len(), found.len(), "{found:#?}");
        for (promised, found) in promised.iter().zip(found) {
            for (field, value) in promised.as_object().unwrap() {
                assert_eq!(found.get(field), Some(value), "{field} of {found}");
            }
        }
    }
}
