//! Keeps credentials while they are good, and takes up new ones.

use std::mem::take;
use std::path::Path;
use std::sync::Arc;

use hyper::header::HeaderValue;
use rustls::ClientConfig;
use tokio::time::Instant;
use tracing::warn;

use super::access::{Access, read};
use super::plugin::Issued;
use super::{kubeconfig, tls};
use crate::watch::error::{About, Result, describe};
use crate::watch::server::ApiServer;

pub(super) struct Credentials {
    server: ApiServer,
    access: Access,
    issued: Option<Issued>,
    authorization: Option<HeaderValue>,
    tls: Option<(tls::Material, Arc<ClientConfig>)>,
    /// Only then is the kubeconfig read again. It may be a ConfigMap, and a mistake in that must not
    /// reach every node at once.
    have_failed: bool,
}

impl Credentials {
    pub fn new(server: ApiServer, access: Access) -> Result<Self> {
        let mut credentials = Self {
            server,
            access,
            issued: None,
            authorization: None,
            tls: None,
            have_failed: false,
        };
        credentials.read_token()?;
        credentials.read_certificates()?;
        Ok(credentials)
    }

    pub fn authorization(&self) -> Option<HeaderValue> {
        self.authorization.clone()
    }

    /// The same allocation for as long as the certificates are the same.
    pub fn tls(&self) -> Option<&Arc<ClientConfig>> {
        self.tls.as_ref().map(|(_, config)| config)
    }

    /// The server has said 401 to a request that was `sent` then.
    pub fn refused(&mut self, sent: Instant) {
        self.issued.take_if(|issued| issued.at <= sent);
        self.have_failed = true;
    }

    /// The TLS handshake has failed.
    pub fn distrusted(&mut self) {
        self.have_failed = true;
    }

    /// Fails only if a plugin does. A file that cannot be used may be half written.
    pub async fn refresh(&mut self) -> Result<()> {
        let reread = take(&mut self.have_failed).then(|| self.read_kubeconfig());
        let user = &self.access.user;
        if let Some(plugin) = user.plugin.as_ref().filter(|_| !user.has_token())
            && self.issued.as_ref().is_none_or(Issued::has_expired)
        {
            self.issued = Some(plugin.run().await?);
        }
        let results = [
            reread,
            Some(self.read_token()),
            Some(self.read_certificates()),
        ];
        for error in results.into_iter().flatten().filter_map(Result::err) {
            let error = self.server.unusable(describe(&*error));
            warn!("{error}; going on with the previous credentials");
        }
        Ok(())
    }

    fn read_kubeconfig(&mut self) -> Result<()> {
        // A pipe can be read only once.
        if self.server.kubeconfig.as_deref().is_some_and(Path::is_file) {
            let new = kubeconfig::find(&self.server)?;
            if new.url != self.access.url {
                return Err("it now names another server, which takes a restart".into());
            }
            (self.access.user, self.access.authority) = (new.user, new.authority);
        }
        Ok(())
    }

    fn read_token(&mut self) -> Result<()> {
        let user = &self.access.user;
        // As in client-go, the file beats an inline token.
        let token = match user.token_file.as_deref().map(token_in) {
            Some(Err(error)) if user.authorization.is_none() => return Err(error),
            token => token.and_then(Result::ok),
        };
        let issued = self.issued.as_ref().and_then(|issued| issued.token.clone());
        let bearer = |token| format!("Bearer {token}");
        let text = (token.map(bearer).or(user.authorization.clone())).or(issued.map(bearer));
        let header = text.map(HeaderValue::try_from).transpose();
        self.authorization = header.about("the token")?;
        (self.authorization.iter_mut()).for_each(|header| header.set_sensitive(true));
        Ok(())
    }

    fn read_certificates(&mut self) -> Result<()> {
        let access = &self.access;
        let is_tls = |url: &String| url.starts_with("https:");
        if !access.url.is_tls() && !access.proxy_url.as_ref().is_some_and(is_tls) {
            return Ok(());
        }
        let issued = self.issued.as_ref().and_then(|it| it.identity.clone());
        let identity = match (issued, &access.user.identity) {
            (None, Some((certificate, key))) => Some((
                certificate.read("client-certificate")?,
                key.read("client-key")?,
            )),
            (issued, _) => issued,
        };
        let authority = access.authority.as_ref();
        let authority = authority.map(|it| it.read("certificate-authority"));
        let material = tls::Material {
            authority: authority.transpose()?,
            is_insecure: access.is_insecure,
            identity,
        };
        if self.tls.as_ref().is_none_or(|(old, _)| *old != material) {
            let config = material.config()?;
            self.tls = Some((material, config.into()));
        }
        Ok(())
    }
}

fn token_in(path: &Path) -> Result<String> {
    let token = read(path).and_then(|bytes| match String::from_utf8(bytes)?.trim() {
        "" => Err("it is empty".into()),
        token => Ok(token.into()),
    });
    token.about(format_args!("the token file {path:?}"))
}
