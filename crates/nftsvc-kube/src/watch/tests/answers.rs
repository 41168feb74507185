//! The forms that an answer may have, and the ways in which it may be broken.

use flate2::Compression;
use flate2::write::GzEncoder;

use super::*;

const GZIP: &str = "Content-Encoding: gzip";
const PROTOBUF: &str = "Content-Type: application/vnd.kubernetes.protobuf";

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// A protobuf field with a length.
fn field(number: u8, value: impl AsRef<[u8]>) -> Vec<u8> {
    let mut field = vec![number << 3 | 2];
    prost::encode_length_delimiter(value.as_ref().len(), &mut field).unwrap();
    [&field, value.as_ref()].concat()
}

fn document(kind: &str, message: &[u8]) -> Vec<u8> {
    let (magic, kind) = (b"k8s\0".into(), field(1, field(2, kind)));
    [magic, kind, field(2, message), field(3, ""), field(4, "")].concat()
}

/// Like [`service`]. A cluster IP that is not UTF-8 makes it undecodable, and an annotation does not.
fn binary_service(name: &str, port: u8, cluster_ip: &[u8]) -> Vec<u8> {
    let annotation = field(12, [field(1, "a"), field(2, [0xff; 200])].concat());
    let metadata = [
        field(1, name),
        field(3, "ns"),
        field(6, port.to_string()),
        annotation,
    ];
    let spec = [field(1, [3 << 3, port]), field(3, cluster_ip)];
    [field(1, metadata.concat()), field(2, spec.concat())].concat()
}

fn binary_list(kind: &str, items: &[Vec<u8>]) -> Vec<u8> {
    let items = items.iter().flat_map(|item| field(2, item));
    document(
        kind,
        &Vec::from_iter(field(1, field(2, "5")).into_iter().chain(items)),
    )
}

fn binary_event(change: &str, message: &[u8]) -> Vec<u8> {
    let event = [field(1, change), field(2, field(1, document("", message)))].concat();
    [(event.len() as u32).to_be_bytes().into(), event].concat()
}

#[test]
fn an_answer_that_is_no_whole_list_deletes_nothing() {
    let whole = list(&[service("a", 1), service("b", 2)], "");
    let cut = &whole[..whole.find(" ,").unwrap()];
    let binary = binary_list(
        "ServiceList",
        &[binary_service("a", 1, b"10.96.0.1"), vec![0; 9]],
    );
    let mut bad_sum = gzip(list(&[], ""));
    let sum = bad_sum.len() - 8;
    bad_sum[sum] ^= 1;
    let texts = [
        cut,
        "{}",
        r#"{"metadata":{"resourceVersion":"5"}}"#,
        "<html>",
        "[]",
    ];
    for (header, answer) in texts.map(|text| ("X: y", text.into())).into_iter().chain([
        (GZIP, bad_sum),
        (GZIP, list(&[], "").into()),
        (PROTOBUF, binary[..binary.len() - 15].into()),
        (PROTOBUF, binary_list("Status", &[])),
        (PROTOBUF, document("ServiceList", b"")),
        (PROTOBUF, list(&[], "").into()),
    ]) {
        run(async {
            let (mut bench, mut watch) = Bench::listed(&[service("a", 1), service("b", 2)]).await;
            watch.part(b"not an event\n");
            bench
                .call("services")
                .await
                .header(header)
                .answer(200, &answer);
            let again = bench.call("services").await;
            assert!(
                !again.head.contains("watch=") && bench.is_quiet().await,
                "{answer:?}"
            );
        });
    }
}

#[test]
fn an_undecodable_object_stays_as_it_was_and_stops_no_other() {
    run(async {
        let (mut bench, mut watch) =
            Bench::listed(&[service("a", 1), damaged("b", 2), service("c", 3)]).await;
        watch.event("MODIFIED", &damaged("a", 6));
        watch.event("DELETED", &damaged("c", 7));
        assert_eq!(bench.update().await, "a:1");
        watch.event("ERROR", r#"{"code":410}"#);
        let relist = bench.call("services").await.with("resourceVersion=7");
        relist.answer(200, list(&[damaged("a", 6), service("d", 4)], ""));
        let _watch = bench.call("services").await.with("watch=true");
        assert_eq!(bench.update().await, "a:1 d:4");
    });
}

#[test]
fn bytes_may_arrive_in_any_pieces_and_any_encoding() {
    let text_list = list(&[service("a", 1), damaged("x", 9), service("b", 2)], "");
    let text_event = format!("{{\"object\":{},\"type\":\"ADDED\"}}\n", service("c", 6));
    let good = |name, port| binary_service(name, port, b"10.96.0.1");
    let items = [good("a", 1), binary_service("x", 9, b"\xff"), good("b", 2)];
    let encodings = [
        ("X: y", text_list.into_bytes(), text_event.into_bytes()),
        (
            PROTOBUF,
            binary_list("ServiceList", &items),
            binary_event("ADDED", &good("c", 6)),
        ),
    ];
    for seed in 0..80 {
        let (header, list, event) = &encodings[seed % 2];
        run(async {
            let (mut bench, mut random) =
                (Bench::new().await, fastrand::Rng::with_seed(seed as u64));
            bench
                .list_nothing(&["nodes", "servicecidrs", "endpointslices"])
                .await;
            for (bytes, expected) in [(list, "a:1 b:2"), (event, "a:1 b:2 c:6")] {
                let call = bench
                    .call("services")
                    .await
                    .with("accept-encoding: gzip")
                    .header(header);
                let (mut call, body) = match seed % 4 < 2 {
                    true => (call.begin(200), bytes.clone()),
                    false => (call.header(GZIP).begin(200), gzip(bytes)),
                };
                let mut rest = &body[..];
                while let Some(piece) =
                    rest.split_off(..random.usize(1..=seed / 2 + 1).min(rest.len()).max(1))
                {
                    call.part(piece);
                }
                // An event must not wait for the end of its watch.
                if bytes == list {
                    call.end();
                }
                assert_eq!(bench.update().await, expected, "seed {seed}");
            }
        });
    }
}

#[test]
fn a_status_in_protobuf_is_understood() {
    run(async {
        let (mut bench, watch) = Bench::listed(&[]).await;
        watch.end();
        let mut watch = bench.call("services").await.header(PROTOBUF).begin(200);
        watch.part(&binary_event("ERROR", &[6 << 3, 0x9a, 0x03])); // code: 410
        let relist = bench
            .call("services")
            .await
            .without("watch=")
            .header(PROTOBUF);
        relist.answer(
            504,
            document("Status", &field(3, "Too large resource version")),
        );
        bench.call("services").await.without("resourceVersion");
    });
}

#[test]
fn an_object_that_is_too_large_in_protobuf_stops_no_other() {
    let good = |name| binary_service(name, 1, b"10.96.0.1");
    let large = [good("large"), field(15, vec![0; 8 << 20])].concat();
    let list = gzip(binary_list("ServiceList", &[large, good("small")]));
    run(async {
        let mut bench = Bench::new().await;
        bench
            .list_nothing(&["nodes", "servicecidrs", "endpointslices"])
            .await;
        let call = bench.call("services").await.header(PROTOBUF).header(GZIP);
        tokio::task::spawn_blocking(|| call.answer(200, list));
        assert_eq!(bench.update().await, "small:1");
    });
}

#[test]
fn an_answer_over_the_limit_is_refused_without_waiting_for_its_end() {
    let megabyte = gzip(vec![b' '; 1 << 20]);
    let endless = [gzip(r#"{"items":["#), megabyte.repeat(66)].concat();
    let mut announced = document("ServiceList", b"");
    announced.truncate(announced.len() - 5);
    // The lengths of the List and of its first item, each 256 MiB.
    announced.extend(b"\x80\x80\x80\x80\x01\x12\x80\x80\x80\x80\x01 and so on");
    for (header, beginning) in [(GZIP, endless), (PROTOBUF, announced)] {
        run(async {
            let mut bench = Bench::new().await;
            let mut unfinished = bench.call("services").await.header(header).begin(200);
            let sender = tokio::task::spawn_blocking(move || {
                unfinished.part(&beginning);
                unfinished
            });
            bench.call("services").await.without("watch=");
            sender.await.unwrap();
        });
    }
}
