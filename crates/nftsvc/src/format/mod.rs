//! Services, settings, routes and problems as data, with the feature `serde`.
//!
//! [`Document`], [`Service`], [`Port`], [`Frontend`], [`Endpoint`], [`Config`], [`Node`] and
//! [`Problem`] can be written and read. [`Route`] and [`Change`] can be written. The format must
//! describe itself, as JSON and YAML do. [`SCHEMA`] lists the fields; an unknown one is an error.
//!
//! ```
//! use nftsvc::{Service, format};
//!
//! let read = |text| format::read::<Service, _>(&mut serde_json::Deserializer::from_str(text));
//! let web = read(r#"{"id": "shop/web", "ports": [{"protocol": "tcp", "port": 80,
//!     "frontends": [{"kind": "clusterIP", "address": "10.96.0.1"}],
//!     "endpoints": [{"address": "10.128.0.2", "port": 8080, "weight": 3}]}]}"#)?;
//! assert_eq!(web.get_ports()[0].get_endpoints()[0].get_weight(), 3);
//!
//! let error = read(r#"{"id": "shop/web", "ports": [{"port": 70000}]}"#).unwrap_err();
//! assert_eq!(error.path(), "ports[0].port");
//! # Ok::<(), format::Error>(())
//! ```

mod export;
mod results;
mod services;
mod settings;
#[cfg(test)]
mod tests;
mod values;

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::model::text::shortened;
use crate::model::{Config, Endpoint, Frontend, Node, OneLine, Port, Problem, Service};
use crate::plan::{Change, Route};
use values::{Version, or_default};

/// The newest version of the format. Later releases read every earlier one.
pub const VERSION: u32 = 1;

/// The JSON Schema of a [`Document`]. Its `$defs` have the other types by their names.
pub const SCHEMA: &str = include_str!("schema.json");

/// A whole file: Services, and perhaps settings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "an object with services")]
#[must_use]
pub struct Document {
    /// For editors. It is not looked at.
    #[serde(rename = "$schema", skip_serializing_if = "Option::is_none")]
    schema: Option<String>,
    /// The version of the format.
    #[serde(default, deserialize_with = "or_default")]
    version: Version,
    /// Everything that is not a Service.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(with = "Option<settings::Settings>"))]
    pub settings: Option<Config>,
    /// The Services.
    #[serde(default, deserialize_with = "or_default")]
    #[cfg_attr(test, schemars(with = "Option<Vec<services::Service>>"))]
    pub services: Vec<Service>,
}

impl Document {
    /// A document of the newest version, without settings.
    pub fn new(services: impl IntoIterator<Item = Service>) -> Self {
        let services = services.into_iter().collect();
        Self {
            services,
            ..Self::default()
        }
    }
}

/// Deserializes any type, also one of yours that holds ours, and says where a bad value is.
///
/// # Errors
///
/// For bad syntax, an unknown or missing field, or a value of the wrong form. A Service that is well
/// formed and cannot work is no error here: it becomes a [`Problem`], as if it had been built.
pub fn read<'de, T: Deserialize<'de>, D: Deserializer<'de>>(from: D) -> Result<T, Error> {
    serde_path_to_error::deserialize(from).map_err(|error| {
        let path = error.path().iter().next().map(|_| error.path().to_string());
        Error {
            path: shortened(&path.unwrap_or_default(), 200),
            cause: shortened(&error.inner().to_string(), 500),
        }
    })
}

/// What [`read`] could not read. It prints as one line, with the path and the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    path: String,
    cause: String,
}

impl Error {
    /// Where it is, such as `services[2].ports[0].port`. It is empty for the whole.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// What is wrong there, in words.
    pub fn cause(&self) -> &str {
        &self.cause
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let colon = if self.path.is_empty() { "" } else { ": " };
        write!(f, "{}{colon}{}", OneLine(&self.path), OneLine(&self.cause))
    }
}

impl std::error::Error for Error {}

/// The model is written and read through plain records, so that its own fields are free to change.
macro_rules! through {
    (written: $($type:ty: $record:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                <$record>::from(self).serialize(to)
            }
        }
    )*};
    (read_too: $($type:ty: $record:ty),*) => {$(
        through!(written: $type: $record);

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                <$record>::deserialize(from)?.try_into().map_err(de::Error::custom)
            }
        }
    )*};
}

through!(read_too:
    Service: services::Service, Port: services::Port, Frontend: services::Frontend,
    Endpoint: services::Endpoint, Config: settings::Settings, Node: settings::Node,
    Problem: results::Problem
);
through!(written: Route: results::Route<'_>, Change: results::Change<'_>);
