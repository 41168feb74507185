//! Chooses the proxy as Go does: the kubeconfig's, or else the environment's.

use std::net::IpAddr;

use hyper::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

use super::access::Url;
use crate::watch::error::Result;

pub(super) fn choose(
    server: &Url,
    proxy_url: Option<&str>,
    environment: impl Fn(&str) -> Option<String>,
) -> Result<Option<Intercept>> {
    let variable = |name: &str| {
        let values = [environment(name), environment(&name.to_lowercase())];
        values.into_iter().flatten().find(|value| !value.is_empty())
    };
    let target: Uri = format!("{}://{}", server.scheme, server.authority).parse()?;
    let name = match server.is_tls() {
        true => "HTTPS_PROXY",
        false => "HTTP_PROXY",
    };
    let (source, url) = match (proxy_url, variable(name)) {
        (Some(url), _) => ("proxy-url", url.into()),
        (None, Some(url)) if !is_exempt(server, &target, variable("NO_PROXY")) => (name, url),
        _ => return Ok(None),
    };
    let is_known = |proxy: &Intercept| {
        let scheme = proxy.uri().scheme_str();
        matches!(scheme, Some("http" | "https" | "socks5" | "socks5h"))
    };
    let proxy = Matcher::builder().all(url).build().intercept(&target);
    // The URL may hold a password, so it is not quoted.
    let fault = || format!("{source}: it is not an http, https or socks5 URL");
    Ok(Some(proxy.filter(is_known).ok_or_else(fault)?))
}

fn is_exempt(server: &Url, target: &Uri, no_proxy: Option<String>) -> bool {
    let no_proxy = no_proxy.unwrap_or_default();
    let port = format!(":{}", server.port());
    // Go also knows `host:port` and `*.domain`, which the matcher does not.
    let entries = no_proxy.split(',').map(str::trim).map(|entry| {
        let entry = entry.strip_suffix(&port).unwrap_or(entry);
        entry.trim_matches(['[', ']']).replace("*.", ".")
    });
    let entries = Vec::from_iter(entries);
    let matcher = Matcher::builder().all("proxy").no(entries.join(","));
    let host = server.host();
    host == "localhost"
        || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        || entries.iter().any(|entry| entry == "*")
        || matcher.build().intercept(target).is_none()
}

#[cfg(test)]
mod tests {
    use hyper::http::uri::Scheme;

    use super::*;

    fn chosen(server: &str, proxy_url: Option<&str>, variables: &str) -> Result<Option<String>> {
        let environment = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|it| it.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        };
        let proxy = choose(&Url::parse(server, &Scheme::HTTPS)?, proxy_url, environment)?;
        Ok(proxy.and_then(|proxy| Some(proxy.uri().host()?.into())))
    }

    #[test]
    fn the_environment_is_read_as_go_reads_it() {
        for (server, variables, expected) in [
            ("10.0.0.1", "", None),
            ("10.0.0.1", "HTTPS_PROXY=a:1 https_proxy=b", Some("a")),
            ("10.0.0.1", "HTTPS_PROXY= https_proxy=socks5://b", Some("b")),
            ("10.0.0.1", "HTTP_PROXY=a ALL_PROXY=b", None),
            ("http://10.0.0.1", "HTTP_PROXY=a HTTPS_PROXY=b", Some("a")),
            ("127.0.0.1", "HTTPS_PROXY=a", None),
            ("[::1]:6443", "HTTPS_PROXY=a", None),
            ("localhost", "HTTPS_PROXY=a", None),
            ("10.0.0.1", "HTTPS_PROXY=a no_proxy=x,10.0.0.0/8", None),
            ("10.0.0.1", "HTTPS_PROXY=a NO_PROXY=*", None),
            ("[fd00::1]", "HTTPS_PROXY=a NO_PROXY=[fd00::1]:443", None),
            ("api.lab:6443", "HTTPS_PROXY=a NO_PROXY=*.lab", None),
            ("api.lab:6443", "HTTPS_PROXY=a NO_PROXY=api.lab:6443", None),
            ("api.lab", "HTTPS_PROXY=a NO_PROXY=api.lab:6443", Some("a")),
        ] {
            let proxy = chosen(server, None, variables).unwrap();
            assert_eq!(proxy.as_deref(), expected, "{server} {variables}");
        }
    }

    #[test]
    fn the_kubeconfigs_proxy_is_never_passed_by() {
        let proxy = chosen("127.0.0.1", Some("http://b"), "HTTPS_PROXY=a NO_PROXY=*");
        assert_eq!(proxy.unwrap().as_deref(), Some("b"));
        for url in ["ftp://me:secret@b", "socks4://b", "http://a b"] {
            let error = chosen("10.0.0.1", Some(url), "").unwrap_err().to_string();
            assert!(error.starts_with("proxy-url") && !error.contains("secret"));
        }
    }
}
