//! Finds the configuration in a file, which may be the ConfigMap that holds it.

use serde_json::Value;

use crate::document::{self, ReadError};
use crate::limits;
use crate::notice::{Notice, Quoted, some_of};

const KIND: &str = "KubeProxyConfiguration";

pub(super) fn locate(bytes: &[u8], notices: &mut Vec<Notice>) -> Result<Value, ReadError> {
    ReadError::check_size(bytes.len(), limits::CONFIG_BYTES, "a configuration")?;
    let mut parse = |bytes: &[u8]| {
        let (documents, twice) = document::parse_leniently(bytes)?;
        notices.extend(twice.map(|it| Notice::warning(format_args!("{it}: the last one counts"))));
        Ok(documents)
    };
    let mut documents = parse(bytes)?;
    documents.retain(|document| !document.is_null());
    if let [only] = &mut documents[..]
        && only.is_object()
        && only["kind"].is_null()
        && only["data"].is_null()
    {
        return Ok(only.take());
    }
    let is_first = documents.first().is_some_and(|first| first["kind"] == KIND);
    let mut seen = Seen::default();
    documents.into_iter().for_each(|it| seen.search(it));
    let (mut found, texts, others) = (seen.found, seen.texts, seen.others);
    if texts.len() > limits::CONFIG_CANDIDATES {
        let keys = some_of(texts.iter().map(|(key, _)| key.as_str()));
        let cause = format_args!("the ConfigMap keys {keys} all mention {KIND}: keep one");
        return Err(ReadError::new(cause));
    }
    for (key, text) in texts {
        let within = |error| ReadError::new(format_args!("key {}: {error}", Quoted(&key)));
        let inner = parse(text.as_bytes()).map_err(within)?;
        found.extend(inner.into_iter().filter(|inner| inner["kind"] == KIND));
    }
    let others = some_of(others.iter().map(String::as_str));
    Err(ReadError::new(match found.len() {
        1 => return Ok(found.remove(0)),
        // kube-proxy reads no further than the first document.
        count if is_first => {
            let text = format_args!("there are {count} of {KIND}, and the first one counts");
            notices.push(Notice::warning(text));
            return Ok(found.remove(0));
        }
        0 if others.is_empty() => format!("there is no {KIND}"),
        0 => format!("there is no {KIND}, only {others}"),
        count => format!("there are {count} of {KIND}: keep one"),
    }))
}

#[derive(Default)]
struct Seen {
    found: Vec<Value>,
    /// The keys and values of ConfigMaps that may hold one.
    texts: Vec<(String, String)>,
    /// What else is in the file, for the message if there is no configuration.
    others: Vec<String>,
}

impl Seen {
    fn search(&mut self, mut value: Value) {
        if value["kind"] == KIND {
            self.found.push(value);
        } else if let Some(Value::Array(items)) = value.get_mut("items").map(Value::take) {
            items.into_iter().for_each(|item| self.search(item));
        } else if let Some(Value::Object(data)) = value.get_mut("data").map(Value::take) {
            // kubeadm calls the key config.conf, EKS config, and others what they like.
            for (key, value) in data {
                match value {
                    Value::String(text) if text.contains(KIND) => self.texts.push((key, text)),
                    _ => self.others.push(format!("ConfigMap key {key}")),
                }
            }
        } else {
            self.others.extend(value["kind"].as_str().map(Into::into));
        }
    }
}
