//! Turns pending changes into a transaction. Nothing here does any I/O.

mod settings;
mod stage;

use std::fmt;

use nftwire::Table;

use crate::layout::{Found, Written};
use crate::model::{Config, ConfigError, Problem, Service};
use crate::plan::{Planner, Route, Routes};

pub(crate) use settings::{Missing, Settings};
pub(crate) use stage::{Commit, Compiler};

/// Compiles Services to tables, without privileges or I/O.
///
/// The same Services in any order give the same tables. What is wrong with a Service costs only
/// that Service, and is listed in [`Compiled::problems`].
///
/// ```
/// use nftsvc::{Config, Endpoint, Frontend, Port, Service};
///
/// let web = Service::new("shop/web").port(
///     Port::tcp(80)
///         .frontend(Frontend::cluster_ip([10, 96, 0, 10]))
///         .endpoint(Endpoint::remote(([10, 244, 2, 7], 8080))),
/// );
/// let compiled = nftsvc::compile(&Config::new(), [&web])?;
/// assert!(compiled.to_string().contains("10.96.0.10 . tcp . 80 . 0 : 10.244.2.7 . 8080"));
/// # Ok::<(), nftsvc::ConfigError>(())
/// ```
///
/// # Errors
///
/// Only if the [settings](Config::validate) cannot work.
pub fn compile(
    config: &Config,
    services: impl IntoIterator<Item = impl Into<Service>>,
) -> Result<Compiled, ConfigError> {
    let settings = Settings::new(config.clone(), Missing::default())?;
    let (mut planner, none) = (Planner::default(), &Routes::default());
    let services = services.into_iter().map(Into::into);
    planner.desired.replace_all(services);
    let (mut changes, notes) = planner.plan(&settings.inputs(none, none));
    let whole = |&it| Written::found(it, &Found::Nothing).whole(config, &Found::Nothing, &changes);
    let (written, tables): (Vec<_>, _) = config.versions.iter().map(whole).unzip();
    let problems = [notes.problems, settings.problems(&written)].concat();
    changes.sort_unstable_by(|a, b| a.service.cmp(&b.service));
    let routes = changes.iter().flat_map(|it| it.after()).cloned().collect();
    Ok(Compiled {
        tables,
        routes,
        problems,
    })
}

/// The result of [`compile`]. It prints as text that `nft -f` loads.
#[derive(Clone, Debug)]
pub struct Compiled {
    tables: Vec<Table>,
    routes: Vec<Route>,
    problems: Vec<Problem>,
}

impl Compiled {
    /// One table for each IP version. What is inside them may change between releases.
    pub fn tables(&self) -> &[Table] {
        &self.tables
    }

    /// What the tables do, by Service and destination.
    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// What was wrong, by Service.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }
}

impl fmt::Display for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tables.iter().try_for_each(|table| table.fmt(f))
    }
}
