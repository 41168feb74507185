//! Names that fit into the kernel and mean the same to every process and release.

use std::borrow::Cow;
use std::sync::Arc;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use siphasher::sip128::SipHasher;

use super::{Port, Protocol, Service};

/// The longest comment that `nft` loads.
const COMMENT_BYTES: usize = 128;
/// Begins the name of a port that spells its key.
const KEY_NAME: &str = "affinity-key:";

impl Service {
    /// An id as the kernel keeps it: the id itself if it fits into 128 bytes, else its beginning and a
    /// hash. A control character, `"`, `\` or `%` takes three times its size.
    ///
    /// Routes, changes, statistics and explanations have this form. Problems and
    /// [`Report::local_endpoints`](crate::Report::local_endpoints) have the id as it was given.
    ///
    /// ```
    /// use nftsvc::Service;
    ///
    /// assert_eq!(Service::short_id("shop/web"), "shop/web");
    /// assert_eq!(Service::short_id(&"long".repeat(100)).len(), 128);
    /// ```
    pub fn short_id(id: &str) -> String {
        short_id(&id.into()).to_string()
    }
}

/// See [`Service::short_id`]. A short id is its own short id.
pub(crate) fn short_id(id: &Arc<str>) -> Arc<str> {
    if escape(id).len() <= COMMENT_BYTES {
        return id.clone();
    }
    let suffix = format!("~{:032x}", hash(id.as_bytes()));
    let mut room = COMMENT_BYTES - suffix.len();
    let fits = |c: &char| {
        let width = c.len_utf8() * if is_special(*c) { 3 } else { 1 };
        room.checked_sub(width).map(|rest| room = rest).is_some()
    };
    let beginning: String = id.chars().take_while(fits).collect();
    (beginning + &suffix).into()
}

/// Percent-encodes what a quoted `nft` string cannot hold.
pub(crate) fn escape(id: &str) -> Cow<'_, str> {
    if !id.contains(is_special) {
        return id.into();
    }
    let encode = |c: char| match is_special(c) {
        true => utf8_percent_encode(&c.to_string(), NON_ALPHANUMERIC).to_string(),
        false => c.to_string(),
    };
    id.chars().map(encode).collect()
}

/// Undoes [`escape`]. `None` for text that it cannot have written.
pub(crate) fn unescape(comment: &str) -> Option<Arc<str>> {
    let id = percent_decode_str(comment).decode_utf8().ok()?;
    ((1..=COMMENT_BYTES).contains(&comment.len()) && escape(&id) == comment).then(|| id.into())
}

/// Identifies a Service's port for as long as its clients should keep their affinity: by its name,
/// or else by its number.
pub(crate) fn port_key(service: &str, port: &Port) -> u64 {
    let digits = (port.name.as_deref()).and_then(|name| name.strip_prefix(KEY_NAME));
    if let Some(key) = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()) {
        return key ^ salt(service, port.protocol);
    }
    let identity = match &port.name {
        Some(name) => format!("{}\n{}\nname {name}", escape(service), port.protocol),
        None => format!("{}\n{}\n{}", escape(service), port.protocol, port.number),
    };
    hash(identity.as_bytes()) as u64
}

/// The kernel keeps a port's key and not its name. This name gives the same key.
#[cfg(feature = "serde")]
pub(crate) fn name_for_key(service: &str, protocol: Protocol, key: u64) -> String {
    format!("{KEY_NAME}{:016x}", key ^ salt(service, protocol))
}

/// Keeps the keys apart where such a name is copied to another Service or protocol.
fn salt(service: &str, protocol: Protocol) -> u64 {
    hash(format!("{}\n{protocol}", escape(service)).as_bytes()) as u64
}

/// Part of the stored format: its results must never change.
pub(crate) fn hash(bytes: &[u8]) -> u128 {
    SipHasher::new().hash(bytes).as_u128()
}

fn is_special(c: char) -> bool {
    c.is_control() || matches!(c, '"' | '\\' | '%')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_id_survives_a_comment() {
        let mut random = fastrand::Rng::with_seed(1);
        let alphabet = Vec::from_iter("a/\"%\n\0\\é\u{85}🦀~ ".chars());
        for _ in 0..2000 {
            let length = random.usize(1..150);
            let id = String::from_iter((0..length).filter_map(|_| random.choice(&alphabet)));
            let short = short_id(&id.into());
            let comment = escape(&short);
            assert!(comment.len() <= COMMENT_BYTES && !comment.contains(['"', '\n', '\0']));
            assert_eq!(unescape(&comment), Some(short.clone()));
            assert_eq!(short_id(&short), short);
        }
    }

    #[test]
    fn the_longest_kubernetes_name_is_kept_and_longer_ids_stay_apart() {
        let longest: Arc<str> = format!("{0}/{0}", "n".repeat(63)).into();
        assert_eq!(short_id(&longest), longest);
        let [a, b] = ["-a", "-b"].map(|end| short_id(&format!("{longest}{end}").into()));
        assert_ne!(a, b);
    }

    #[test]
    fn comments_that_we_did_not_write_name_nobody() {
        for comment in ["", "100%", "%zz", "%41", "%FF", "a\"b"] {
            assert_eq!(unescape(comment), None, "{comment}");
        }
    }
}
