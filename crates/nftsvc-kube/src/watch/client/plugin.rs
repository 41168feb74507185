//! Runs a kubeconfig's `exec` credential plugin.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::time::{Instant, timeout};

use crate::watch::error::{About, Result};
use crate::{document, limits};

const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Plugin {
    pub command: PathBuf,
    pub arguments: Vec<String>,
    pub variables: Vec<(String, String)>,
    pub answer: Answer,
}

/// What a plugin prints.
pub(super) enum Answer {
    ExecCredential,
    /// JSON, with the token and its expiry at these pointers.
    Fields(String, String),
    Token,
}

/// What a plugin answered.
pub(super) struct Issued {
    pub token: Option<String>,
    /// A certificate and its key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    pub at: Instant,
    expiry: Option<Timestamp>,
}

impl Issued {
    pub fn has_expired(&self) -> bool {
        self.expiry.is_some_and(|expiry| expiry <= Timestamp::now())
    }
}

impl Plugin {
    pub async fn run(&self) -> Result<Issued> {
        let issued = timeout(TIMEOUT, async { self.answer.parse(&self.output().await?) }).await;
        let issued = issued.unwrap_or_else(|_| Err("it did not end in time".into()));
        issued.about(format_args!("the credential plugin {:?}", self.command))
    }

    async fn output(&self) -> Result<Vec<u8>> {
        let mut child = Command::new(&self.command)
            .args(&self.arguments)
            .envs(self.variables.iter().cloned())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let (mut output, limit) = (Vec::new(), limits::CONFIG_BYTES);
        if let Some(pipe) = child.stdout.take() {
            pipe.take(limit as u64 + 1).read_to_end(&mut output).await?;
        }
        document::ReadError::check_size(output.len(), limit, "its answer")?;
        match child.wait().await? {
            status if status.success() => Ok(output),
            status => Err(status.to_string().into()),
        }
    }
}

impl Answer {
    fn parse(&self, output: &[u8]) -> Result<Issued> {
        let answer = || Result::<Value>::Ok(document::parse(output)?.pop().unwrap_or_default());
        let status = match self {
            Self::ExecCredential => answer()?.get("status").cloned().unwrap_or_default(),
            Self::Fields(token, expiry) => {
                let answer = answer()?;
                json!({"token": answer.pointer(token), "expirationTimestamp": answer.pointer(expiry)})
            }
            Self::Token => json!({"token": str::from_utf8(output)?.trim()}),
        };
        let text = |key| status[key].as_str().filter(|it| !it.is_empty());
        let pem = |key| text(key).map(Vec::from);
        let expiry = text("expirationTimestamp").map(str::parse).transpose();
        let issued = Issued {
            token: text("token").map(Into::into),
            identity: pem("clientCertificateData").zip(pem("clientKeyData")),
            at: Instant::now(),
            expiry: expiry.about("status.expirationTimestamp")?,
        };
        match issued.token.is_some() || issued.identity.is_some() {
            true => Ok(issued),
            false => Err("its status has neither a token nor a certificate and key".into()),
        }
    }
}
