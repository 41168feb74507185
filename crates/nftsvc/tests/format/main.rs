//! The data format. Only `export` touches the kernel, in a network namespace of its own.

mod export;
mod generate;
mod reading;
mod samples;
mod text;

use nftsvc::format;
use serde_json::Value;

fn read<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, format::Error> {
    format::read(&mut serde_json::Deserializer::from_str(text))
}

fn written(value: &impl serde::Serialize) -> Value {
    serde_json::to_value(value).unwrap()
}
