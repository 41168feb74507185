//! From `-f` and `--config` to a cluster.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use nftsvc::{Compiled, Config, IpVersion, OneLine};
use nftsvc_kube::{Cluster, Kind, Notice, limits, read_file};

use crate::options::{ProxyOptions, TableOptions};
use crate::output::{self, Misuse, Outcome};

/// Where the objects are.
#[derive(Args, Clone, Debug)]
pub struct Files {
    /// Kubernetes objects, or Services in nftsvc's own format, as JSON or YAML: files, folders, or -
    /// for standard input.
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1.., required = true)]
    pub paths: Vec<PathBuf>,
}

/// A cluster on its way from files.
pub struct Input {
    pub cluster: Cluster,
    /// Whether some object was invalid.
    pub outcome: Outcome,
    /// The kinds of Kubernetes object that the files have.
    kinds: HashSet<Kind>,
    /// Those of a file in our own format, under the flags.
    settings: Option<Config>,
    /// The ids of all Services in the files, kept only under a proxy name.
    pub listed: Option<Vec<String>>,
    /// The doubts about kube-proxy's defaults, which concern only Kubernetes objects.
    of_defaults: Vec<Notice>,
    flags: (ProxyOptions, TableOptions),
    stdin_taken: bool,
}

impl Input {
    /// Reads the configuration, and reports on it.
    pub fn new(proxy: &ProxyOptions, table: &TableOptions) -> Result<Self> {
        let config = proxy.proxy_config()?;
        let mut outcome = Outcome::Done;
        let mut of_defaults = Vec::new();
        match &proxy.config {
            Some(path) => outcome.notices(&(name(path) + ": "), &config.notices, proxy.strict)?,
            None => of_defaults.clone_from(&config.notices),
        }
        Ok(Self {
            cluster: proxy.cluster(table, config)?,
            outcome,
            kinds: HashSet::new(),
            settings: None,
            of_defaults,
            listed: proxy.service_proxy_name.as_ref().map(|_| Vec::new()),
            flags: (proxy.clone(), table.clone()),
            stdin_taken: proxy.config.as_deref().is_some_and(is_stdin),
        })
    }

    /// Reads the objects, and reports on them. A later one replaces an earlier one of its name.
    pub fn read(&mut self, files: &Files) -> Result<()> {
        for path in expand(&files.paths)? {
            let _reading = crate::memory::Reading::file(name(&path));
            if is_stdin(&path) && std::mem::replace(&mut self.stdin_taken, true) {
                bail!(Misuse(
                    "- is given twice, and standard input can be read once".into()
                ));
            }
            let manifest = read_file(&read(&path, limits::FILE_BYTES)?);
            let mut manifest = manifest.with_context(|| name(&path))?;
            (self.kinds).extend(manifest.objects.iter().map(|object| object.kind()));
            if !self.kinds.is_empty() {
                let doubts = std::mem::take(&mut self.of_defaults);
                self.outcome.notices("", &doubts, self.flags.0.strict)?;
            }
            if let Some(settings) = manifest.settings.take() {
                let settings = self.flags.0.over_file(settings, &self.flags.1);
                let settings = settings.with_context(|| name(&path))?;
                let is_first = self.settings.as_ref().is_none_or(|it| *it == settings);
                ensure!(
                    is_first,
                    "{}: its settings differ from an earlier file's",
                    name(&path)
                );
                self.settings = Some(settings);
            }
            if let Some(listed) = &mut self.listed {
                let services = manifest
                    .objects
                    .iter()
                    .filter(|it| it.kind() == Kind::Service);
                listed.extend(services.map(|service| service.id().into()));
            }
            self.cluster.load(manifest);
            let notices = self.cluster.take_notices();
            self.outcome
                .notices(&(name(&path) + ": "), &notices, false)?;
        }
        ensure!(
            self.settings.is_none() || self.kinds.is_empty(),
            "the input has both settings and Kubernetes objects, which take theirs from --config and the Node"
        );
        if let Some(notice) = self.cluster.oversize() {
            bail!("{notice}");
        }
        if let Some(notice) = self.cluster.missing_node() {
            bail!("{notice}. Add the Node to the input, or name ours with --hostname-override");
        }
        self.outcome.notices("", &self.cluster.unmatched(), false)?;
        self.outcome
            .notices("", &self.cluster.doubts(), self.flags.0.strict)
    }

    /// The settings that follow from the flags and from what was read so far.
    pub fn config(&self) -> Config {
        (self.settings.clone()).unwrap_or_else(|| self.cluster.config())
    }

    /// Whether there are Kubernetes Services, and nothing that could give them endpoints.
    pub fn lacks_slices(&self) -> bool {
        self.kinds.contains(&Kind::Service) && !self.kinds.contains(&Kind::EndpointSlice)
    }

    /// Compiles what was read, and reports on it.
    pub fn compile(&mut self) -> Result<Compiled> {
        // The rules may be for another machine, so this one's kernel has no say.
        let both = || (self.cluster.config()).ip_versions([IpVersion::V4, IpVersion::V6]);
        let config = self.settings.clone().unwrap_or_else(both);
        let compiled = nftsvc::compile(&config, self.cluster.services())?;
        self.outcome.problems(compiled.problems());
        if compiled.routes().is_empty() {
            output::warning("the input has no Service that can be programmed");
        }
        Ok(compiled)
    }
}

/// Puts the manifests in a folder, in the order of their names, in the folder's place.
pub fn expand(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if is_stdin(path) || !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let entries =
            fs::read_dir(path).and_then(|entries| entries.map(|e| Ok(e?.path())).collect());
        let mut inside: Vec<PathBuf> = entries.with_context(|| name(path))?;
        inside.retain(|path| is_manifest(path) && !path.is_dir());
        ensure!(
            !inside.is_empty(),
            "{}: there is no .json, .yaml or .yml file in it",
            name(path)
        );
        inside.sort();
        files.append(&mut inside);
    }
    Ok(files)
}

/// Hidden files are editors' locks and the like.
fn is_manifest(path: &Path) -> bool {
    let name = path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase();
    !name.starts_with('.')
        && [".json", ".yaml", ".yml"]
            .iter()
            .any(|end| name.ends_with(end))
}

fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// What messages call a file.
pub fn name(path: &Path) -> String {
    match is_stdin(path) {
        true => "standard input".into(),
        false => OneLine(&path.to_string_lossy()).to_string(),
    }
}

/// The whole of a file or of standard input, unless it has more than `limit` bytes.
pub fn read(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let read = || {
        let (source, size): (Box<dyn Read>, u64) = if is_stdin(path) {
            (Box::new(io::stdin().lock()), 0)
        } else {
            let file = File::open(path)?;
            let size = file.metadata()?.len();
            (Box::new(file), size)
        };
        let too_large = || format!("the file is over the limit of {} MiB", limit >> 20);
        ensure!(size <= limit as u64, too_large());
        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(size as usize)
            .context("the file does not fit in memory")?;
        source.take(limit as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() <= limit, too_large());
        Ok(bytes)
    };
    read().with_context(|| name(path))
}
