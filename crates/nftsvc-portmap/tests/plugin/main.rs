//! The plugin as a runtime runs it, each test in network namespaces of its own.

mod differential;
mod host;
mod lifecycle;
mod protocol;
mod runtime;
