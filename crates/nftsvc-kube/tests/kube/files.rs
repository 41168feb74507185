use nftsvc_kube::{Kind, Severity, read_objects};

use crate::{assert_has, objects};

const SERVICE: &str =
    r#""metadata": {"name": "web"}, "spec": {"clusterIP": "10.96.0.10", "ports": [{"port": 80}]}"#;
const YAML: &str = "\
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  clusterIP: 10.96.0.10
  ports:
  - port: 80
";

fn json() -> String {
    format!(r#"{{{SERVICE}, "kind": "Service"}}"#)
}

fn error(text: impl AsRef<[u8]>) -> String {
    read_objects(text.as_ref()).unwrap_err().to_string()
}

#[test]
fn every_wrapping_gives_the_same_object() {
    let json = json();
    let deployment = r#"{"kind": "Deployment", "spec": {"ports": 1, "type": []}, "items": 2}"#;
    for text in [
        json.clone(),
        format!("[{json}]"),
        format!(r#"{{"items": [{deployment}, null, {json}], "kind": "List"}}"#),
        format!(r#"{{"items": [{{"items": [{json}], "kind": "List"}}], "kind": "List"}}"#),
        format!(r#"{{"items": [{{{SERVICE}}}], "kind": "ServiceList"}}"#),
        format!(r#"{{"kind": "PodList", "items": [{{{SERVICE}}}]}} {json}"#),
        format!(r#"{{"kind": "IPAllowList", "items": ["192.0.2.1"]}} {json}"#),
        format!(r#"{{"kind": "IPAllowList", "items": {{}}}} {json}"#),
        format!(r#"{{"kind": "ResourceList", "items": [{json}]}}"#),
        format!(r#"{{"kind": "List", "items": null}}{{}}{json}null"#),
        format!("{deployment}\n---\n{json}\n"),
        format!("{json}\n# the end\n"),
        format!("{json}\n...\n"),
        json.replace(r#""spec""#, r#""a": "\"\\", # 5" disk{}"spec""#)
            .replace("{}", "\n "),
        format!("# the beginning\n{json}"),
        json.replace("80", "80.0").replace("web", r"w\u0065b"),
        json.replace(r#""web""#, r#""web", "namespace": null, "labels": null"#),
        YAML.replace('\n', "\r\n"),
        YAML.replace(
            "  name: web",
            "  name: web\n  labels: {1: a, true: b, 1.5: d}",
        ),
        YAML.replace('\n', " # note\n"),
        format!("---\n# nothing\n---\n\n---\n{YAML}...\n---\n"),
        format!("kind: ConfigMap\ndata: {{80: a, commit: 1234e567}}\n---\n\u{feff}{YAML}"),
        format!("x: &p {{port: 80}}\n{}", YAML.replace("port: 80", "*p")),
        format!("x: &s {{clusterIP: 10.0.0.1, type: ClusterIP}}\n{YAML}  <<: *s\n"),
    ] {
        let manifest = read_objects(text.as_bytes()).unwrap_or_else(|e| panic!("{text}: {e}"));
        assert_eq!(
            (manifest.objects, manifest.notices),
            (objects(YAML), vec![]),
            "{text}"
        );
    }
}

#[test]
fn every_encoding_gives_the_same_object() {
    for text in [json(), YAML.into()] {
        for text in [format!("\u{feff}{text}"), text] {
            let little = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [little, big, text.into_bytes()] {
                assert_eq!(read_objects(&bytes).unwrap().objects, objects(YAML));
            }
        }
    }
    let latin = [b"# caf\xe9\n", YAML.as_bytes()].concat();
    assert_eq!(read_objects(&latin).unwrap().objects, objects(YAML));
}

#[test]
fn bad_syntax_gets_its_position_and_cause() {
    assert_eq!(
        error("{\"kind\": \"List\",\n \"items\": [}"),
        "invalid JSON: expected value at line 2 column 12"
    );
    assert_has(error("kind: Service\nspec:\n  a: [1\n"), "line ");
    assert_has(error("kind: Service\nkind: Node\n"), "line 2");
    assert_has(
        error(json().replace(r#""spec""#, r#"spec""#)),
        "invalid JSON: key must be a string",
    );
    assert_has(
        error(json().replace(r#""spec""#, r#"notes": "see #5", "spec""#)),
        "invalid JSON: key must be a string",
    );
    assert_has(error(format!("{YAML}\0\0\0")), "a NUL byte at line 9");
    assert_has(
        error(YAML.replace("kind: ", "kind:\u{a0}")),
        "line 2 has a no-break space",
    );
    assert_has(error(format!("// note\n{}", json())), "JSON has none");
    assert_has(error(b"\x1f\x8b\x08"), "compressed");
    assert_has(error(b"\xff\xfe{\0\""), "cut off");
}

#[test]
fn what_is_not_an_object_fails_the_file() {
    assert_has(
        error("error: You must be logged in"),
        "document 1: kind is missing",
    );
    assert_has(
        error(format!("{YAML}---\nNAME TYPE")),
        r#"document 2: expected a Kubernetes object, found "NAME TYPE""#,
    );
    assert_has(
        error("kind: List\nitems: 5"),
        "items: expected a list, found 5",
    );
}

#[test]
fn a_list_that_is_cut_off_anywhere_is_refused() {
    let json = format!(r#"{{"items": [{0}, {0}], "kind": "List"}}"#, json());
    let yaml = format!("apiVersion: v1\nitems:\n- {}", YAML.replace('\n', "\n  "));
    for text in [json, yaml] {
        for end in 1..text.len() {
            assert!(
                read_objects(&text.as_bytes()[..end]).is_err(),
                "{}",
                &text[..end]
            );
        }
    }
}

#[test]
fn an_item_that_cannot_be_identified_is_an_error_of_its_own() {
    for (item, expected) in [
        (
            json().replace("Service", "service"),
            "is not written as Service",
        ),
        (
            json().replace("Service", "Servce"),
            r#"kind "Servce" is not written as Service"#,
        ),
        ("5".into(), "items[0]: expected an object, found 5"),
        (format!("{{{SERVICE}}}"), r#"item "web": kind is missing"#),
        (
            r#"{"kind": "Service"}"#.into(),
            "Service: metadata.name is missing",
        ),
        (
            r#"{"kind": "Service", "metadata": []}"#.into(),
            "metadata: expected an object",
        ),
    ] {
        let text = format!(r#"{{"kind": "List", "items": [{item}, {}]}}"#, json());
        let manifest = read_objects(text.as_bytes()).unwrap();
        assert_eq!(manifest.objects, objects(YAML));
        assert_eq!(manifest.notices[0].severity(), Severity::Error);
        assert_has(&manifest.notices[0], expected);
    }
}

#[test]
fn legacy_endpoints_are_named() {
    let manifest = read_objects(b"{kind: Endpoints, metadata: {name: web}, subsets: []}").unwrap();
    assert_has(
        &manifest.notices[0],
        r#"Endpoints "web": this legacy kind is ignored"#,
    );
}

#[test]
fn an_object_tells_its_name_whatever_else_is_in_it() {
    let metadata = r#"{"name": "a", "namespace": "b", "resourceVersion": "7"}"#;
    let text = format!(r#"{{"kind": "Service", "spec": 5, "metadata": {metadata}}}"#);
    let object = objects(&text).remove(0);
    assert_eq!(
        (object.id(), object.namespace(), object.name()),
        ("b/a", Some("b"), "a")
    );
    assert_eq!(
        (object.kind(), object.resource_version()),
        (Kind::Service, "7")
    );
}
