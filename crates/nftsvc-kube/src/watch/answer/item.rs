//! What lists and watches are made of, in either encoding.

use serde::Deserialize;

use crate::object::Object;
use crate::watch::error::BoxError;

/// An object, or what can be told of one that cannot be decoded.
pub(in crate::watch) enum Item {
    Whole(Object),
    Damaged {
        id: String,
        version: String,
        cause: BoxError,
    },
}

impl Item {
    pub(super) fn damaged(Named { metadata }: Named, cause: impl Into<BoxError>) -> Self {
        let metadata = metadata.unwrap_or_default();
        let namespace = metadata.namespace.filter(|it| !it.is_empty());
        Self::Damaged {
            id: namespace.map(|it| it + "/").unwrap_or_default() + &metadata.name,
            version: metadata.resource_version,
            cause: cause.into(),
        }
    }

    pub fn id(&self) -> &str {
        match self {
            Self::Whole(object) => object.id(),
            Self::Damaged { id, .. } => id,
        }
    }

    pub fn resource_version(&self) -> &str {
        match self {
            Self::Whole(object) => object.resource_version(),
            Self::Damaged { version, .. } => version,
        }
    }
}

/// As much of any object as names it.
#[derive(prost::Message, Deserialize)]
pub(super) struct Named {
    #[prost(message, tag = 1)]
    metadata: Option<Name>,
}

#[derive(prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Name {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, optional, tag = 3)]
    namespace: Option<String>,
    #[prost(string, tag = 6)]
    resource_version: String,
}

/// The `metadata` of a List.
#[derive(prost::Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(in crate::watch) struct Page {
    #[prost(string, tag = 2)]
    pub resource_version: String,
    #[prost(string, optional, tag = 3)]
    pub r#continue: Option<String>,
}

/// The type of a watch event.
pub(in crate::watch) enum Change {
    Put,
    Delete,
    Bookmark,
}

impl Change {
    /// `None` for an error event.
    pub(super) fn named(name: &str) -> Option<Self> {
        match name {
            "ADDED" | "MODIFIED" => Some(Self::Put),
            "DELETED" => Some(Self::Delete),
            "ERROR" => None,
            _ => Some(Self::Bookmark),
        }
    }
}

/// Bytes that arrived whole, and that we cannot take. Asking for them again would not help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(in crate::watch) struct Malformed(String);

impl Malformed {
    pub(super) fn because(cause: impl ToString) -> BoxError {
        Self(cause.to_string()).into()
    }
}

/// Takes the items of a list.
pub(in crate::watch) trait Sink {
    fn take(&mut self, item: Item) -> impl Future<Output = ()> + Send;
}
