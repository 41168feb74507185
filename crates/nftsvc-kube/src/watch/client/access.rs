//! Where a server is and how to get in, as a kubeconfig or a pod says it.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use hyper::http::uri::{Authority, Scheme};
use hyper::{HeaderMap, Uri};

use super::plugin::Plugin;
use crate::watch::error::{About, Result};
use crate::{ReadError, limits};

pub(super) struct Access {
    pub url: Url,
    pub proxy_url: Option<String>,
    /// The name that the server's certificate must have, if it is not the URL's.
    pub server_name: Option<String>,
    pub authority: Option<Secret>,
    pub is_insecure: bool,
    pub compresses: bool,
    pub user: User,
}

#[derive(Default)]
pub(super) struct User {
    /// The value of the header `Authorization`, for an inline token or a password.
    pub authorization: Option<String>,
    pub token_file: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(Secret, Secret)>,
    pub plugin: Option<Plugin>,
    pub impersonation: HeaderMap,
}

impl User {
    pub fn is_anonymous(&self) -> bool {
        !self.has_token() && self.identity.is_none() && self.plugin.is_none()
    }

    pub fn has_token(&self) -> bool {
        self.authorization.is_some() || self.token_file.is_some()
    }
}

/// PEM text, or where it is.
pub(super) enum Secret {
    Inline(Vec<u8>),
    File(PathBuf),
}

impl Secret {
    pub fn read(&self, field: &str) -> Result<Vec<u8>> {
        match self {
            Self::Inline(bytes) => Ok(bytes.clone()),
            Self::File(path) => read(path).about(format_args!("{field} {path:?}")),
        }
    }
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>> {
    let (mut bytes, limit) = (Vec::new(), limits::CONFIG_BYTES);
    (File::open(path)?.take(limit as u64 + 1)).read_to_end(&mut bytes)?;
    ReadError::check_size(bytes.len(), limit, "the file")?;
    Ok(bytes)
}

#[derive(Clone, PartialEq)]
pub(super) struct Url {
    pub scheme: Scheme,
    pub authority: Authority,
    /// What a gateway wants in front of every path.
    pub prefix: String,
}

impl Url {
    /// `usual` is the scheme of a bare host.
    pub fn parse(text: &str, usual: &Scheme) -> Result<Self> {
        let uri: Uri = match text.contains("://") {
            true => text.parse()?,
            false => format!("{usual}://{text}").parse()?,
        };
        let is_known = |scheme: &&Scheme| [Scheme::HTTP, Scheme::HTTPS].contains(scheme);
        let scheme = uri.scheme().filter(is_known);
        let authority = uri.authority().filter(|it| !it.host().is_empty());
        let authority = authority.ok_or("the URL has no host")?.as_str();
        let authority: Authority = authority.rsplit('@').next().unwrap_or_default().parse()?;
        if authority.port().is_none() && authority.as_str() != authority.host() {
            return Err("the URL's port is not a number up to 65535".into());
        }
        Ok(Self {
            scheme: scheme.ok_or("the URL is neither https nor http")?.clone(),
            authority,
            prefix: uri.path().trim_end_matches('/').into(),
        })
    }

    pub fn is_tls(&self) -> bool {
        self.scheme == Scheme::HTTPS
    }

    pub fn port(&self) -> u16 {
        (self.authority.port_u16()).unwrap_or(if self.is_tls() { 443 } else { 80 })
    }

    /// Without the brackets of an IPv6 address.
    pub fn host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }
}
