//! Kubeconfigs, and how long what they give is kept. `tests/daemon` has those that need TLS.

use super::*;

/// A plugin whose token is the number of times that it has run, with these fields beside it.
fn counting_plugin(fields: &str) -> String {
    let script =
        format!(r#"echo >>"$0"; echo "{{status: {{token: run$(wc -l <"$0")$SUFFIX, {fields}}}}}""#);
    format!(
        "exec: {{command: sh, args: [-c, '{script}', COUNT], env: [{{name: SUFFIX, value: x}}]}}"
    )
}

#[test]
fn a_rotated_token_is_used_at_once_and_a_lost_one_is_remembered() {
    run(async {
        let (mut bench, watch) = Bench::listed(&[]).await;
        let token = bench.folder.path().join("token");
        fs::write(&token, "second").unwrap();
        drop(watch.with("Bearer first\n"));
        let call = bench.call("services").await.with("Bearer second");
        fs::remove_file(token).unwrap();
        call.answer(401, "{}");
        bench.call("services").await.with("Bearer second");
    });
}

#[test]
fn a_plugin_runs_again_only_when_its_token_has_expired_or_is_refused() {
    let cases = [
        ("", true),
        ("2100-01-01T00:00:00Z", true),
        ("2000-01-01T00:00:00Z", false),
    ];
    for (expiry, is_kept) in cases {
        run(async {
            let count = tempfile::NamedTempFile::new().unwrap();
            let user = counting_plugin(&format!("expirationTimestamp: {expiry}"));
            let user = user.replace("COUNT", count.path().to_str().unwrap());
            let mut bench = Bench::with(&user, |server| server).await;
            let mut calls = Vec::new();
            for resource in ["nodes", "servicecidrs", "endpointslices"] {
                calls.push(bench.call(resource).await);
            }
            bench.call("services").await.answer(500, "{}");
            calls.push(bench.call("services").await);
            if !is_kept {
                return drop(calls.pop().unwrap().with("Bearer run5x"));
            }
            // Four refusals of one token are one reason to get another.
            for call in calls {
                call.with("Bearer run1x").answer(401, "{}");
            }
            for resource in ["nodes", "servicecidrs", "endpointslices", "services"] {
                let _unanswered = bench.call(resource).await.with("Bearer run2x");
            }
        });
    }
}

#[test]
fn a_changed_kubeconfig_counts_only_after_a_refusal_and_never_moves_the_server() {
    run(async {
        let mut bench = Bench::with("token: first", |server| server).await;
        let path = bench.folder.path().join("kubeconfig");
        let text = fs::read_to_string(&path).unwrap();
        for (status, file, expected) in [
            (500, text.replace("first", "second"), "first"),
            (401, text.replace("first", "second"), "second"),
            (
                401,
                text.replace("first", "third").replace("gateway", "other"),
                "second",
            ),
            (401, "[".into(), "second"),
            (401, text.clone(), "first"),
        ] {
            let call = bench.call("services").await;
            fs::write(&path, file).unwrap();
            call.answer(status, "{}");
            let call = bench.call("services").await.with("GET /gateway/");
            call.with(&format!("Bearer {expected}")).answer(500, "{}");
        }
    });
}

#[test]
fn a_proxy_is_sent_plain_http_requests_whole() {
    run(async {
        let mut bench = Bench::new().await;
        let _direct = bench.call("services").await;
        let path = bench.folder.path().join("kubeconfig");
        let fields = "server: 'http://api.test', proxy-url: 'http://me:pass@";
        let text = fs::read_to_string(&path).unwrap();
        fs::write(&path, text.replace("server: 'http://", fields)).unwrap();
        let _watcher = Watcher::start(ApiServer::kubeconfig(path), &bench.cluster).await;
        let call = bench
            .call("services")
            .await
            .with("GET http://api.test/api/v1/services?");
        call.with("proxy-authorization: Basic bWU6cGFzcw==");
    });
}

#[test]
fn users_are_read_as_client_go_reads_them() {
    for (user, expected) in [
        ("token: a, token: b", "Bearer b"),
        ("token: a, tokenFile: token", "Bearer first"),
        ("token: a, tokenFile: absent", "Bearer a"),
        (
            "token: 1234, tokenFile: '', client-key-data: '', exec: null",
            "Bearer 1234",
        ),
        ("token: 0123", "Bearer 0123"),
        (
            "token: 123456.0123456789012340",
            "Bearer 123456.0123456789012340",
        ),
        ("username: me, password: 1.50", "Basic bWU6MS41MA=="),
        (
            "auth-provider: {name: gcp, config: {cmd-path: echo, cmd-args: a}}",
            "Bearer a",
        ),
        (
            r#"auth-provider: {name: gcp, config: {access-token: old, cmd-path: echo,
               cmd-args: '{"a": {"b": "new"}}', token-key: '{.a.b}'}}"#,
            "Bearer new",
        ),
        ("token: a, exec: {command: absent}", "Bearer a"),
        ("username: me, password: pass", "Basic bWU6cGFzcw=="),
        (
            "auth-provider: {name: oidc, config: {id-token: a}}",
            "Bearer a",
        ),
        (
            "as: me, as-groups: [a, b]",
            "impersonate-group: a\nimpersonate-group: b",
        ),
        (
            "as: me, as-user-extra: {a/b: [c]}",
            "impersonate-extra-a%2fb: c",
        ),
    ] {
        run(async {
            let mut bench = Bench::with(user, |server| server).await;
            bench.call("services").await.with(expected);
        });
    }
}

#[test]
fn an_unusable_kubeconfig_is_named_with_its_field_and_not_quoted() {
    let whole = |cluster: &str, user: &str| {
        format!(
            "{{current-context: c, contexts: [{{name: c, context: {{cluster: c, user: u}}}}],
              clusters: [{{name: c, cluster: {{{cluster}}}}}], users: [{{name: u, user: {user}}}]}}"
        )
    };
    let cluster = |fields| whole(&format!("server: 'https://a', {fields}"), "{token: secret}");
    let user = |value| whole("server: 'https://a', insecure-skip-tls-verify: true", value);
    for (text, expected) in [
        (
            "users:\n- user: {token: secret}\n  name: [".into(),
            "invalid YAML",
        ),
        ("secret".into(), "expected an object"),
        ("current-context: c".into(), r#"there is no context "c""#),
        (
            whole("server: ''", "{}"),
            "clusters[0].cluster.server: it is missing",
        ),
        (
            whole("server: 'ftp://me:secret@a'", "{}"),
            "neither https nor http",
        ),
        (whole("server: 'https://a:64430443'", "{}"), "port"),
        (
            cluster("certificate-authority-data: secret"),
            "authority-data: it is not base64",
        ),
        (
            cluster("certificate-authority-data: YWJj"),
            "no certificate in PEM",
        ),
        (
            cluster("certificate-authority: absent"),
            "absent\": No such file",
        ),
        (
            cluster("certificate-authority: /dev/zero"),
            "over the limit of 4 MiB",
        ),
        (cluster("proxy-url: 'ftp://me:secret@a'"), "proxy-url"),
        (cluster("tls-server-name: 'a b'"), "tls-server-name"),
        (
            cluster("insecure-skip-tls-verify: maybe"),
            "expected true or false",
        ),
        (user("secret"), "users[0].user: expected an object"),
        (
            user("{token: [secret]}"),
            "users[0].user.token: expected text",
        ),
        (user("{token: a, token: 1.50}"), "put it in quotes"),
        (user("{tokenFile: absent}"), "the token file"),
        (user("{client-certificate-data: YWJj}"), "client-key"),
        (user("{auth-provider: {name: gcp}}"), "use exec instead"),
    ] {
        run(async {
            let file = tempfile::NamedTempFile::new().unwrap();
            fs::write(&file, &text).unwrap();
            let cluster = Cluster::new("here", ProxyConfig::default(), nftsvc::Config::new());
            let started = Watcher::start(ApiServer::kubeconfig(file.path()), &cluster).await;
            let error = started.unwrap_err().to_string();
            let is_named = error.contains(file.path().to_str().unwrap());
            assert!(
                is_named && error.contains(expected) && !error.contains("secret"),
                "{error}"
            );
        });
    }
}
