//! Reads a kubeconfig as client-go does: an empty value is an absent one, and of a key that is
//! given twice the last counts. No message quotes a value, as many are secrets.

use std::env;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};
use hyper::http::uri::Scheme;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::access::{Access, Secret, Url, User, read};
use super::plugin::{Answer, Plugin};
use crate::document;
use crate::notice::Quoted;
use crate::watch::error::{About, BoxError, Result};
use crate::watch::server::ApiServer;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const EXEC_EXTENSION: &str = "client.authentication.k8s.io/exec";

pub(super) fn find(server: &ApiServer) -> Result<Access> {
    let url = server.url.as_deref();
    let Some(path) = &server.kubeconfig else {
        return match url {
            Some(url) => access(url, &Section::ABSENT, &Section::ABSENT),
            None => in_cluster(),
        };
    };
    let bytes = read(path)?;
    let (mut documents, _) = document::parse_leniently(&bytes)?;
    restore_secrets(&mut documents, &bytes);
    let root = |value| Section {
        path: String::new(),
        value,
        folder: path.parent(),
    };
    let roots: Vec<_> = documents.iter().map(root).collect();
    let mut current = None;
    for root in &roots {
        current = current.or(root.text("current-context")?);
    }
    let context = match (named(&roots, "context", current.as_deref())?, &current) {
        (None, Some(name)) => return Err(format!("there is no context {}", Quoted(name)).into()),
        (context, _) => context.unwrap_or(Section::ABSENT),
    };
    let part = |kind| -> Result<_> {
        Ok(named(&roots, kind, context.text(kind)?.as_deref())?.unwrap_or(Section::ABSENT))
    };
    let (cluster, user) = (part("cluster")?, part("user")?);
    if let Some(url) = url.map(Into::into).or(cluster.text("server")?) {
        return access(&url, &cluster, &user);
    }
    let cause = match (current, context.text("cluster")?) {
        _ if !cluster.value.is_null() => return Err(cluster.fault("server", "it is missing")),
        (None, _) => "it has no current-context".into(),
        (_, name) => format!("there is no cluster {}", Quoted(&name.unwrap_or_default())),
    };
    // With a kubeconfig that leads to no cluster, client-go tries the pod's.
    let access = in_cluster().map_err(|_| cause.as_str())?;
    tracing::warn!("using the pod's service account, and not the kubeconfig {path:?}: {cause}");
    Ok(access)
}

/// YAML rounds an unquoted secret that looks like a float, unless it is asked for text.
fn restore_secrets(documents: &mut [Value], bytes: &[u8]) {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Secrets {
        users: Vec<Secrets>,
        user: Option<Box<Secrets>>,
        token: Option<String>,
        password: Option<String>,
    }
    let typed: Vec<Secrets> = document::parse(bytes).unwrap_or_default();
    for (document, secrets) in documents.iter_mut().zip(typed) {
        for (index, entry) in secrets.users.into_iter().enumerate() {
            let user = entry.user.unwrap_or_default();
            for (key, text) in [("token", user.token), ("password", user.password)] {
                let value = document.pointer_mut(&format!("/users/{index}/user/{key}"));
                if let (Some(value), Some(text)) = (value.filter(|it| it.is_f64()), text) {
                    *value = text.into();
                }
            }
        }
    }
}

fn in_cluster() -> Result<Access> {
    let variable = |name| env::var(name).about(name);
    let host = variable("KUBERNETES_SERVICE_HOST")?;
    let port = variable("KUBERNETES_SERVICE_PORT")?;
    let url = match host.contains(':') {
        true => format!("https://[{host}]:{port}"),
        false => format!("https://{host}:{port}"),
    };
    let mut access = access(&url, &Section::ABSENT, &Section::ABSENT)?;
    let authority = Path::new(SERVICE_ACCOUNT).join("ca.crt");
    access.authority = authority.exists().then_some(Secret::File(authority));
    access.user.token_file = Some(Path::new(SERVICE_ACCOUNT).join("token"));
    Ok(access)
}

/// The first cluster, user or context of a name, in any of the file's documents.
fn named<'a>(roots: &[Section<'a>], kind: &str, name: Option<&str>) -> Result<Option<Section<'a>>> {
    for root in roots {
        for entry in root.list(&format!("{kind}s"))? {
            if entry.text("name")?.as_deref() == name {
                return entry.field(kind).map(Some);
            }
        }
    }
    Ok(None)
}

fn access(url: &str, cluster: &Section<'_>, user: &Section<'_>) -> Result<Access> {
    let authority = cluster.secret("certificate-authority")?;
    let is_insecure = cluster.flag("insecure-skip-tls-verify")?;
    let user = User {
        authorization: authorization(user)?,
        token_file: user.file("tokenFile")?,
        identity: identity(user)?,
        plugin: plugin(&user.field("exec")?, url, cluster)?.or(provider_command(user)?),
        impersonation: impersonation(user)?,
    };
    let usual = match authority.is_none() && !is_insecure && user.is_anonymous() {
        true => Scheme::HTTP,
        false => Scheme::HTTPS,
    };
    Ok(Access {
        url: Url::parse(url.trim(), &usual).about("the server")?,
        proxy_url: cluster.text("proxy-url")?,
        server_name: cluster.text("tls-server-name")?,
        authority,
        is_insecure,
        compresses: !cluster.flag("disable-compression")?,
        user,
    })
}

fn authorization(user: &Section<'_>) -> Result<Option<String>> {
    // Its digits could not be restored, as in JSON.
    if let Some(key) = ["token", "password"]
        .iter()
        .find(|key| user.value[key].is_f64())
    {
        return Err(user.fault(key, "it looks like a number: put it in quotes"));
    }
    let provider = user.field("auth-provider")?;
    let stored = provider.field("config")?;
    // A stored access token is only the last answer of the command, if there is one.
    let has_command = stored.text("cmd-path")?.is_some();
    let provided = stored
        .text("id-token")?
        .or(stored.text("access-token")?.filter(|_| !has_command));
    if provided.is_none() && !has_command && !provider.value.is_null() {
        return Err(user.fault("auth-provider", "it holds no token: use exec instead"));
    }
    if let Some(token) = provided.or(user.text("token")?) {
        return Ok(Some(format!("Bearer {}", token.trim())));
    }
    let password = user.text("password")?.unwrap_or_default();
    let basic = |name| BASE64_STANDARD.encode(format!("{name}:{password}"));
    Ok((user.text("username")?).map(|name| format!("Basic {}", basic(name))))
}

fn identity(user: &Section<'_>) -> Result<Option<(Secret, Secret)>> {
    let Some(certificate) = user.secret("client-certificate")? else {
        return Ok(None);
    };
    let missing = || user.fault("client-key", "the client certificate needs one");
    let key = user.secret("client-key")?.ok_or_else(missing)?;
    Ok(Some((certificate, key)))
}

fn plugin(exec: &Section<'_>, url: &str, cluster: &Section<'_>) -> Result<Option<Plugin>> {
    if exec.value.is_null() {
        return Ok(None);
    }
    let command = match exec.text("command")? {
        Some(name) if name.contains('/') => exec.file("command")?.unwrap_or_default(),
        Some(name) => name.into(),
        None => return Err(exec.fault("command", "it is missing")),
    };
    let mut spec = json!({"interactive": false});
    if exec.flag("provideClusterInfo")? {
        let authority = cluster.secret("certificate-authority")?;
        let authority = authority.map(|it| it.read("certificate-authority"));
        let extension = named(
            std::slice::from_ref(cluster),
            "extension",
            Some(EXEC_EXTENSION),
        )?;
        spec["cluster"] = json!({
            "server": url,
            "certificate-authority-data": authority.transpose()?.map(|it| BASE64_STANDARD.encode(it)),
            "insecure-skip-tls-verify": cluster.flag("insecure-skip-tls-verify")?,
            "proxy-url": cluster.text("proxy-url")?,
            "tls-server-name": cluster.text("tls-server-name")?,
            "config": extension.map(|it| it.value),
        });
    }
    let version = exec.text("apiVersion")?;
    let request = json!({"apiVersion": version, "kind": "ExecCredential", "spec": spec});
    let mut variables = Vec::new();
    for variable in exec.list("env")? {
        let value = variable.text("value")?.unwrap_or_default();
        variables.extend(variable.text("name")?.map(|name| (name, value)));
    }
    variables.push(("KUBERNETES_EXEC_INFO".into(), request.to_string()));
    Ok(Some(Plugin {
        command,
        arguments: exec.texts("args")?,
        variables,
        answer: Answer::ExecCredential,
    }))
}

/// The command of the provider `gcp`, which client-go no longer has.
fn provider_command(user: &Section<'_>) -> Result<Option<Plugin>> {
    let config = user.field("auth-provider")?.field("config")?;
    let Some(command) = config.text("cmd-path")? else {
        return Ok(None);
    };
    // From `{.credential.access_token}` to `/credential/access_token`.
    let pointer = |path: String| {
        let steps = path
            .split(['{', '}', '"', '$', '.', '[', ']', '\''])
            .filter(|it| !it.is_empty());
        steps.flat_map(|step| ["/", step]).collect()
    };
    let arguments = config.text("cmd-args")?.unwrap_or_default();
    Ok(Some(Plugin {
        command: command.into(),
        arguments: arguments.split_whitespace().map(Into::into).collect(),
        variables: Vec::new(),
        answer: match config.text("token-key")?.map(pointer) {
            Some(token) => Answer::Fields(
                token,
                config.text("expiry-key")?.map(pointer).unwrap_or_default(),
            ),
            None => Answer::Token,
        },
    }))
}

fn impersonation(user: &Section<'_>) -> Result<HeaderMap> {
    let mut wishes = vec![
        ("user".into(), Vec::from_iter(user.text("as")?)),
        ("uid".into(), Vec::from_iter(user.text("as-uid")?)),
        ("group".into(), user.texts("as-groups")?),
    ];
    let extra = user.field("as-user-extra")?;
    for (key, _) in extra.value.as_object().into_iter().flatten() {
        let escaped = utf8_percent_encode(key, NON_ALPHANUMERIC);
        wishes.push((format!("extra-{escaped}"), extra.texts(key)?));
    }
    let mut headers = HeaderMap::new();
    for (name, values) in wishes {
        let name = HeaderName::try_from(format!("impersonate-{name}"))?;
        for value in values {
            headers.try_append(&name, HeaderValue::try_from(value).about(&name)?)?;
        }
    }
    Ok(headers)
}

/// A value of the file, and the path that names it in messages.
struct Section<'a> {
    path: String,
    value: &'a Value,
    /// Where relative paths begin.
    folder: Option<&'a Path>,
}

impl Section<'_> {
    const ABSENT: Self = Self {
        path: String::new(),
        value: &Value::Null,
        folder: None,
    };

    fn field(&self, key: &str) -> Result<Self> {
        if !self.value.is_object() && !self.value.is_null() {
            return Err(self.mismatch("an object"));
        }
        Ok(Self {
            path: self.path_of(key),
            value: &self.value[key],
            folder: self.folder,
        })
    }

    fn path_of(&self, key: &str) -> String {
        let dot = if self.path.is_empty() { "" } else { "." };
        format!("{}{dot}{key}", self.path)
    }

    fn fault(&self, key: &str, cause: &str) -> BoxError {
        format!("{}: {cause}", self.path_of(key)).into()
    }

    fn mismatch(&self, wanted: &str) -> BoxError {
        let colon = if self.path.is_empty() { "" } else { ": " };
        format!("{}{colon}expected {wanted}", self.path).into()
    }

    fn own_text(&self) -> Result<String> {
        match self.value {
            Value::Null => Ok(String::new()),
            Value::String(text) => Ok(text.clone()),
            Value::Array(_) | Value::Object(_) => Err(self.mismatch("text")),
            unquoted => Ok(unquoted.to_string()),
        }
    }

    fn text(&self, key: &str) -> Result<Option<String>> {
        Ok(Some(self.field(key)?.own_text()?).filter(|text| !text.is_empty()))
    }

    fn texts(&self, key: &str) -> Result<Vec<String>> {
        self.list(key)?.iter().map(Self::own_text).collect()
    }

    fn flag(&self, key: &str) -> Result<bool> {
        let flag = self.text(key)?.map_or(Ok(false), |text| text.parse());
        flag.map_err(|_| self.fault(key, "expected true or false"))
    }

    fn list(&self, key: &str) -> Result<Vec<Self>> {
        let list = self.field(key)?;
        let entry = |(index, value)| Self {
            path: format!("{}[{index}]", list.path),
            value,
            folder: self.folder,
        };
        match list.value {
            Value::Null => Ok(Vec::new()),
            Value::Array(entries) => Ok(entries.iter().enumerate().map(entry).collect()),
            _ => Err(list.mismatch("a list")),
        }
    }

    fn file(&self, key: &str) -> Result<Option<PathBuf>> {
        let folder = self.folder.unwrap_or(Path::new(""));
        Ok(self.text(key)?.map(|path| folder.join(path)))
    }

    /// `KEY-data`, or else the file that `KEY` names.
    fn secret(&self, key: &str) -> Result<Option<Secret>> {
        let inline = format!("{key}-data");
        let Some(text) = self.text(&inline)? else {
            return Ok(self.file(key)?.map(Secret::File));
        };
        // `base64` wraps its lines unless it is told not to.
        match BASE64_STANDARD.decode(String::from_iter(text.split_whitespace())) {
            Ok(bytes) => Ok(Some(Secret::Inline(bytes))),
            Err(_) => Err(self.fault(&inline, "it is not base64")),
        }
    }
}
