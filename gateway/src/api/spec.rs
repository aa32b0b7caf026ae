//! A workload's spec in bodies and replies. Its schema comes from the same table of fields as policies do.

use std::borrow::Cow;

use allot_bus_schemas::{
    WorkloadSpec,
    fields::{Field, SPEC, Shape},
};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize, Serializer, de::IgnoredAny};
use serde_json::{Map, Value, json};

#[derive(Deserialize)]
#[serde(transparent)]
pub struct Spec(pub Box<WorkloadSpec>);

pub fn line_of(words: &[String]) -> String {
    // It would quote a plain `--flag=value` too.
    let quoted = |word: &String| match shlex::try_quote(&word.replace('=', "-")) {
        Ok(Cow::Borrowed(_)) => word.clone(),
        _ => shlex::try_quote(word).unwrap_or_default().into_owned(),
    };
    words.iter().map(quoted).collect::<Vec<_>>().join(" ")
}

/// Run:ai has a command and its arguments as lines.
impl Serialize for Spec {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut whole = json!(self.0);
        for (field, words) in [("command", &self.0.command), ("args", &self.0.args)] {
            whole.get_mut(field).into_iter().for_each(|own| *own = line_of(words).into());
        }
        whole.serialize(serializer)
    }
}

impl JsonSchema for Spec {
    fn schema_name() -> Cow<'static, str> {
        "Spec".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        object_of(SPEC)
    }
}

fn object_of(fields: &[Field]) -> Schema {
    let schema_of = |field: &Field| match field.shape {
        Shape::Flag => json!({"type": "boolean"}),
        Shape::Integer => json!({"type": "integer"}),
        Shape::Number => json!({"type": "number"}),
        Shape::Quantity | Shape::Text | Shape::Word(_) => json!({"type": "string"}),
        Shape::Words => json!({"type": ["string", "array"], "items": {"type": "string"}}),
        Shape::List => json!({"type": "array", "items": {"type": "string"}}),
        Shape::Group(own) => object_of(own).into(),
        Shape::Records(own) | Shape::Items(own) => {
            json!({"type": "array", "items": object_of(own)})
        }
    };
    let properties: Map<_, Value> =
        fields.iter().map(|field| (field.name.to_owned(), schema_of(field))).collect();
    json_schema!({"type": "object", "properties": properties, "additionalProperties": false})
}

/// A part of a body that its route reads by itself.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub struct Unread(#[schemars(with = "Map<String, Value>")] IgnoredAny);
