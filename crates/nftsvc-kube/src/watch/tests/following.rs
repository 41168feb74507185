//! When we list, when we watch, and when we wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use super::*;
use crate::watch::pauses::hurried;

#[test]
fn the_first_update_waits_for_every_page_of_every_list() {
    run(async {
        let mut bench = Bench::new().await;
        bench
            .call("nodes")
            .await
            .with("metadata.name%3Dhere")
            .answer(200, list(&[], ""));
        bench.list_nothing(&["servicecidrs"]).await;
        let first = bench
            .call("services")
            .await
            .with("service-proxy-name")
            .with("resourceVersion=0");
        first.answer(200, list(&[service("a", 1)], "more"));
        let second = bench.call("services").await.with("continue=more");
        assert!(bench.is_quiet().await);
        second.answer(200, list(&[service("b", 2)], ""));
        bench.call("endpointslices").await.answer(403, "{}");
        let slices = bench.call("endpointslices").await;
        assert!(bench.is_quiet().await);
        slices.answer(200, r#"{"items":null,"metadata":{"resourceVersion":"5"}}"#);
        assert_eq!(bench.update().await, "a:1 b:2");
    });
}

#[test]
fn a_cluster_without_service_cidrs_is_served_and_may_get_them() {
    for status in [403, 404] {
        run(async {
            let mut bench = Bench::new().await;
            bench
                .list_nothing(&["nodes", "services", "endpointslices"])
                .await;
            bench
                .call("servicecidrs")
                .await
                .answer(status, "page not found");
            bench.update().await;
            let cidr = r#"{"metadata":{"name":"a"},"spec":{"cidrs":["10.96.0.0/16"]}}"#;
            bench
                .call("servicecidrs")
                .await
                .answer(200, list(&[cidr.into()], ""));
            assert_eq!(
                bench
                    .watcher
                    .update(&mut bench.cluster)
                    .await
                    .changes(Kind::ServiceCidr),
                1
            );
        });
    }
}

#[test]
fn a_watch_resumes_where_it_ended_and_an_expired_one_lists_again() {
    run(async {
        let (mut bench, mut watch) = Bench::listed(&[service("a", 1), service("b", 2)]).await;
        watch.event("MODIFIED", &service("a", 6));
        assert_eq!(bench.update().await, "a:6 b:2");
        watch.event("BOOKMARK", r#"{"metadata":{"resourceVersion":"8"}}"#);
        watch.stream.write_all(b"0\r\n\r\n").unwrap();

        let mut watch = bench
            .call("services")
            .await
            .with("resourceVersion=8")
            .begin(200);
        watch.event(
            "ERROR",
            r#"{"kind":"Status","status":"Failure","code":410}"#,
        );
        // A gateway's timeout is no reason to turn from the cache to etcd. A cache that lags is.
        for answer in [
            "timeout",
            r#"{"message":"Timeout: Too large resource version: 8, current: 5"}"#,
        ] {
            let relist = bench.call("services").await.with("resourceVersion=8");
            relist
                .without("watch=")
                .without("limit=")
                .answer(504, answer);
        }
        let newest = bench.call("services").await;
        assert!(!newest.head.contains("resourceVersion"), "{}", newest.head);
        newest.answer(200, list(&[service("a", 6), service("c", 3)], ""));
        bench.until("a:6 c:3").await;
    });
}

#[test]
fn a_kind_whose_watch_panics_is_listed_again() {
    run(async {
        let mut bench = Bench::observed(|request| assert_ne!(request.status(), Some(418))).await;
        bench
            .list_nothing(&["nodes", "servicecidrs", "endpointslices"])
            .await;
        for (name, expected) in [("a", "a:1"), ("b", "b:1")] {
            let call = bench.call("services").await;
            assert!(!call.head.contains("watch="), "{}", call.head);
            call.answer(200, list(&[service(name, 1)], ""));
            bench.until(expected).await;
            bench.call("services").await.with("watch=true").begin(418);
        }
    });
}

#[test]
fn service_cidrs_that_fail_or_hang_do_not_hold_up_the_first_update() {
    for status in [Some(500), None] {
        run(async {
            let mut bench = Bench::new().await;
            bench
                .list_nothing(&["nodes", "services", "endpointslices"])
                .await;
            if let Some(status) = status {
                bench.call("servicecidrs").await.answer(status, "broken");
            }
            let unanswered = bench.call("servicecidrs").await;
            bench.update().await;
            let cidr = r#"{"metadata":{"name":"a"},"spec":{"cidrs":["10.96.0.0/16"]}}"#;
            unanswered.answer(200, list(&[cidr.into()], ""));
            let update = bench.watcher.update(&mut bench.cluster).await;
            assert_eq!(update.changes(Kind::ServiceCidr), 1);
        });
    }
}

#[test]
fn no_request_comes_sooner_than_the_server_asked_or_an_absent_kind_deserves() {
    run(async {
        let mut bench = Bench::new().await;
        for (resource, status, header, least) in [
            ("services", 429, "Retry-After: 45", 45),
            ("endpointslices", 503, "Retry-After: 40", 40),
            ("servicecidrs", 404, "X: y", 15),
            ("servicecidrs", 404, "X: y", 60),
        ] {
            let (call, start) = (bench.call(resource).await, Instant::now());
            call.header(header).answer(status, "not now");
            let (calls, least) = (&bench.calls[resource], hurried(Duration::from_secs(least)));
            while start.elapsed() < least {
                assert!(calls.is_empty(), "{resource}");
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        }
    });
}

#[test]
fn a_watch_that_is_refused_or_cut_off_is_no_reason_to_list() {
    run(async {
        let (mut bench, mut watch) = Bench::listed(&[]).await;
        watch.part(br#"{"type":"ADDED","obj"#);
        watch.end();
        for status in [401, 403, 429, 500, 504] {
            bench
                .call("services")
                .await
                .with("watch=true")
                .answer(status, "no");
        }
        let mut watch = bench.call("services").await.with("watch=true").begin(200);
        watch.event("ERROR", r#"{"code":429}"#);
        drop(bench.call("services").await.with("watch=true"));
        bench
            .call("services")
            .await
            .with("watch=true")
            .with("resourceVersion=5");
    });
}

#[test]
fn a_server_that_cannot_select_by_cluster_ip_is_asked_for_all_services() {
    run(async {
        let mut bench = Bench::new().await;
        let first = bench
            .call("services")
            .await
            .with("GET /gateway/api/v1/services?");
        first.with("spec.clusterIP%21%3DNone").answer(400, "{}");
        bench.call("services").await.without("fieldSelector");
    });
}

#[test]
fn versions_that_went_back_make_every_kind_list_afresh_and_no_others_do() {
    run(async {
        let (mut bench, mut watch) = Bench::listed(&[service("a", 1)]).await;
        let _other_watches = [
            bench.call("nodes").await,
            bench.call("endpointslices").await,
        ];
        watch.event("ADDED", &service("lost", 9));
        assert_eq!(bench.update().await, "a:1 lost:9");
        let at = |version: &str| list(&[], "").replace("\"5\"", version);

        // A watch that is silent after a break may be on another server, which is up to date.
        drop(watch);
        let mut watch = bench
            .call("services")
            .await
            .with("resourceVersion=9")
            .begin(200);
        let check = bench.call("nodes").await.without("resourceVersion");
        check.with("nftsvc%2Fnothing").answer(200, at("\"9\""));
        watch.event("MODIFIED", &service("a", 10));
        assert_eq!(bench.update().await, "a:10 lost:9");

        watch.event("BOOKMARK", r#"{"metadata":{"resourceVersion":"4"}}"#);
        bench.call("nodes").await.answer(500, "starting");
        bench
            .call("nodes")
            .await
            .with("nothing")
            .answer(200, at("\"5\""));
        let relist = bench.call("services").await.without("resourceVersion");
        relist.answer(200, list(&[service("a", 1)], ""));
        bench.until("a:1").await;
        bench
            .call("endpointslices")
            .await
            .without("resourceVersion");
    });
}

#[test]
fn only_lists_and_events_count_as_hearing_from_the_server() {
    run(async {
        let count = Arc::new(AtomicUsize::new(0));
        let counter = count.clone();
        let hear = move |_| _ = counter.fetch_add(1, Relaxed);
        let mut bench = Bench::with("", |server| server.on_heard(hear)).await;
        for status in [200, 401, 429] {
            bench.call("services").await.answer(status, "<html>");
        }
        let call = bench.call("services").await;
        assert_eq!(count.load(Relaxed), 0);
        call.answer(200, list(&[], ""));
        let mut watch = bench.call("services").await.begin(200);
        watch.event("BOOKMARK", r#"{"metadata":{"resourceVersion":"8"}}"#);
        watch.event("ERROR", r#"{"code":500}"#);
        bench.call("services").await;
        assert_eq!(count.load(Relaxed), 2);
    });
}
