//! A workload's spec, as Run:ai's requests and replies hold it.
//!
//! Allot's `WorkloadSpec` has Run:ai's field names, so only a few things need translating.

use std::borrow::Cow;

use allot_bus_schemas::{
    Refusal, Security, WorkloadSpec,
    fields::{self, Field, SPEC, Shape},
};
use allot_documents::Node;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize, Serializer, de::DeserializeOwned};
use serde_json::{Map, Value, json};

/// A spec whose command and arguments are written as lines, as Run:ai has them, and not as lists.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Spec(pub Box<WorkloadSpec>);

impl Serialize for Spec {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut spec = json!(self.0);
        for (field, words) in [("command", &self.0.command), ("args", &self.0.args)] {
            if let Some(value) = spec.get_mut(field) {
                *value = command_line(words).into();
            }
        }
        spec.serialize(serializer)
    }
}

/// The schema comes from the table of fields that policies use too, so the two cannot disagree.
impl JsonSchema for Spec {
    fn schema_name() -> Cow<'static, str> {
        "Spec".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        object_schema(SPEC)
    }
}

fn object_schema(fields: &[Field]) -> Schema {
    let properties: Map<String, Value> =
        fields.iter().map(|field| (field.name.to_owned(), field_schema(field))).collect();
    json_schema!({"type": "object", "properties": properties, "additionalProperties": false})
}

fn field_schema(field: &Field) -> Value {
    match field.shape {
        Shape::Flag => json!({"type": "boolean"}),
        Shape::Integer => json!({"type": "integer"}),
        Shape::Number => json!({"type": "number"}),
        Shape::Quantity | Shape::Text | Shape::Word(_) => json!({"type": "string"}),
        Shape::Words => json!({"type": ["string", "array"], "items": {"type": "string"}}),
        Shape::List => json!({"type": "array", "items": {"type": "string"}}),
        Shape::Group(fields) => object_schema(fields).into(),
        Shape::Records(fields) | Shape::Items(fields) => {
            json!({"type": "array", "items": object_schema(fields)})
        }
    }
}

/// Joins words into a line that a shell would split into the same words.
pub fn command_line(words: &[String]) -> String {
    let quoted: Vec<_> = words.iter().map(|word| quote(word)).collect();
    quoted.join(" ")
}

fn quote(word: &str) -> Cow<'_, str> {
    // `shlex` quotes any word with an `=`, which is needless and ugly in `--flag=value`.
    if let Ok(Cow::Borrowed(_)) = shlex::try_quote(&word.replace('=', "-")) {
        return word.into();
    }
    // Quoting fails only for a NUL, which no shell can pass on.
    shlex::try_quote(word).unwrap_or_default()
}

/// Reads the `spec` of an asset. The keys in `skipped_keys` are allowed, and left to the caller.
pub fn read_asset_spec<T: DeserializeOwned>(
    spec: &Node,
    skipped_keys: &[&str],
) -> Result<T, Refusal> {
    spec.read_part(skipped_keys, &[]).map_err(|problem| problem.refusal.within("spec"))
}

/// Reads a spec that may have the fields of `security` at its top level, as environments do.
pub fn read_flat_spec(node: &Node) -> Result<WorkloadSpec, Refusal> {
    let security_fields = fields::find(SPEC, "security").map_or(SPEC, |field| field.shape.fields());

    let mut spec: WorkloadSpec = read_asset_spec(node, &field_names(security_fields))?;
    let security: Security = read_asset_spec(node, &field_names(SPEC))?;
    if security != Security::default() {
        spec.security = Some(Box::new(security));
    }
    Ok(spec)
}

fn field_names(fields: &[Field]) -> Vec<&'static str> {
    fields.iter().map(|field| field.name).collect()
}
