//! Flowtables.

use super::Priority;

/// A fast path for forwarded TCP and UDP connections. Once a rule has [applied](crate::Rule::apply)
/// it to one, packets that arrive on its devices skip every later hook, and so every other rule.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Flowtable {
    pub(crate) priority: Priority,
    pub(crate) devices: Vec<String>,
    pub(crate) flags: u32,
}

impl Flowtable {
    pub(crate) const OFFLOAD: u32 = 1;
    pub(crate) const COUNTER: u32 = 2;

    /// One on the ingress hooks of these devices, at priority 0.
    pub fn new(devices: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut devices = Vec::from_iter(devices.into_iter().map(|it| it.as_ref().to_owned()));
        devices.sort_unstable();
        devices.dedup();
        Self {
            priority: Priority::FILTER,
            devices,
            flags: 0,
        }
    }

    /// Sets its place among the chains on the ingress hook.
    pub fn priority(self, priority: impl Into<Priority>) -> Self {
        Self {
            priority: priority.into(),
            ..self
        }
    }

    /// Has the network cards forward the connections. The kernel refuses if one cannot.
    pub fn offload(self) -> Self {
        Self {
            flags: self.flags | Self::OFFLOAD,
            ..self
        }
    }

    /// Keeps the connections' counters up to date.
    pub fn counters(self) -> Self {
        Self {
            flags: self.flags | Self::COUNTER,
            ..self
        }
    }

    /// The devices, sorted.
    pub fn devices(&self) -> &[String] {
        &self.devices
    }
}
