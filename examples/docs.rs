//! Makes the Rust snippets of the manual doctests.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}

#[cfg(doctest)]
#[doc = include_str!("../docs/embedding.md")]
mod embedding {}

#[cfg(doctest)]
#[doc = include_str!("../docs/editor.md")]
mod editor {}

#[cfg(doctest)]
#[doc = include_str!("../docs/explain.md")]
mod explain {}

#[cfg(doctest)]
#[doc = include_str!("../docs/nftwire.md")]
mod nftwire {}

#[cfg(doctest)]
#[doc = include_str!("../docs/services.md")]
mod services {}
