//! Command lines that were written for kube-proxy, in the form that clap takes.

use std::ffi::OsString;
use std::path::Path;

/// Several installers let the user change the image, and not the command.
const KUBE_PROXY: &str = "kube-proxy";

/// Takes the program's name and its arguments. Those of other commands than `run` stay as they are.
pub fn normalize(words: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let mut words = Vec::from_iter(words);
    let program = words.first().and_then(|path| Path::new(path).file_name());
    if program.is_some_and(|name| name == KUBE_PROXY) {
        words.splice(..1, ["nftsvc".into(), "run".into()]);
    }
    if words.get(1).is_none_or(|command| command != "run") {
        return words;
    }
    words.into_iter().filter_map(normalize_word).collect()
}

fn normalize_word(word: OsString) -> Option<OsString> {
    let Some(flag) = word.to_str().filter(|text| text.starts_with("--")) else {
        return Some(word);
    };
    let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
    match (name, value) {
        ("--help" | "--version", "" | "=true" | "=raw") => Some(name.into()),
        // `false`, or a version for kube-proxy to call itself by.
        ("--help" | "--version", _) => None,
        _ => Some((name.replace('_', "-") + value).into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kube_proxys_name_and_spellings_become_ours() {
        for (given, expected) in [
            ("/usr/local/bin/kube-proxy", "nftsvc run"),
            (
                "kube-proxy --a_b=c_d=e --f_g h_i",
                "nftsvc run --a-b=c_d=e --f-g h_i",
            ),
            (
                "nftsvc run --version=false --version=raw",
                "nftsvc run --version",
            ),
            (
                "kube-proxy/nftsvc apply --a_b",
                "kube-proxy/nftsvc apply --a_b",
            ),
        ] {
            let words = normalize(given.split(' ').map(Into::into));
            assert_eq!(words.join(" ".as_ref()), expected);
        }
    }
}
