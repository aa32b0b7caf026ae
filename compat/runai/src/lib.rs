//! Translates between the objects of NVIDIA Run:ai's API and Allot's messages.
//!
//! The gateway's REST API serves these shapes, and [`import`] converts a saved set of them into
//! manifests. Nothing here talks to a cluster. Run:ai refers to objects by id where Allot uses
//! names, so the caller looks ids up.
//!
//! The doc comments on types that derive `JsonSchema` appear in the gateway's OpenAPI document.

pub mod access;
pub mod credentials;
pub mod import;
pub mod org_units;
pub mod pools;
pub mod spec;

use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::Value;

/// Returns a type's JSON Schema without references, so that its nested fields can be walked.
pub fn inline_schema<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    settings.into_generator().into_root_schema_for::<T>().to_value()
}
