//! Makes the schema from the records, and holds the committed one to it.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::values::{Number, Numeric, Spelt, Text, Version};
use super::{Document, SCHEMA, VERSION, results};

macro_rules! inline_schema {
    ($([$($generics:tt)*] $type:ty: $schema:expr;)*) => {$(
        impl<$($generics)*> JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                $schema
            }
        }
    )*};
}

inline_schema! {
    [T: Spelt] Text<T>: T::schema();
    [T: Numeric] Number<T>: T::schema();
    [] Version: json_schema!({"type": "integer", "minimum": 1, "maximum": VERSION});
}

#[test]
fn the_schema_is_that_of_the_types() {
    let mut generator = SchemaSettings::draft2020_12().into_generator();
    generator.subschema_for::<results::Change<'_>>();
    generator.subschema_for::<results::Problem>();
    let schema = generator.into_root_schema_for::<Document>();
    let made = serde_json::to_string_pretty(&schema).unwrap() + "\n";
    if std::env::var_os("UPDATE_SCHEMA").is_some() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/src/format/schema.json");
        return std::fs::write(path, made).unwrap();
    }
    let value = |text| serde_json::from_str::<serde_json::Value>(text).unwrap();
    assert!(
        value(&made) == value(SCHEMA),
        "UPDATE_SCHEMA=1 has this test write it anew"
    );
}
