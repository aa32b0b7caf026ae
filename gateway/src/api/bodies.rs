//! Run:ai's bodies as Allot's messages, for a program that has no cluster to ask. Ids are for it to turn into names.

use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::Value;

pub use super::{
    assets::flat_spec,
    credentials::Credential,
    pools::{PoolFields, pool_settings},
    queues::{OrgUnitFields, PoolIds, queue_action},
    rules::SubjectType,
    scopes::ScopeType,
    spec::{Spec, line_of},
};

/// The JSON Schema of a body, without references. It tells which fields are read.
pub fn schema_of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::default().with(|own| own.inline_subschemas = true);
    settings.into_generator().into_root_schema_for::<T>().to_value()
}
