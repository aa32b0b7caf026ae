//! One of Run:ai's objects while it is converted. Whatever is not taken out of it is reported.

use allot_bus_schemas::Refusal;
use allot_documents::Node;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{
    export::Sort,
    report::{Note, Object, Status},
};

/// What Run:ai records or works out about an object, and nobody sets. These are beside its name.
const BOOKKEEPING: &str = "children clientId clusterId clusterInfo clusterName compliance complianceIssues createdAt \
    createdBy custom departmentId domain effective effectiveEnabled id isDefault kind lastLiveness lastLogin name \
    overtimeData parent phase phaseMessage projectId projectName runnable scopeName source status tenantId \
    totalResources updateCount updatedAt updatedBy usageTimes usedBy uuid version";

/// Fields that Allot lacks, with the value at which nothing is lost.
const NO_LOSS: [(&str, &str); 16] = [
    ("autoDelete", "false"),
    ("clusterLocalAccessOnly", "false"),
    ("dataSharing", "false"),
    ("enforceRunaiScheduler", "true"),
    ("ephemeral", "false"),
    ("gpuNetworkAccelerationDetection", "Auto"),
    ("isCustomPort", "false"),
    ("isCustomUrl", "false"),
    ("masterSpecSameAsWorker", "true"),
    ("mountPropagation", "None"),
    ("nodeLevelSchedulerEnabled", "false"),
    ("overProvisioningRatio", "1"),
    ("overrideUidGidInWorkspace", "false"),
    ("private", "false"),
    ("userCredential", "false"),
    ("volumeMode", "Filesystem"),
];

const NO_SUCH_FIELD: &str = "Allot has no such field; check that you can do without it";

pub struct Draft {
    pub sort: Sort,
    pub id: String,
    pub object: Object,
    /// With the fields of its `meta` beside its others.
    pub body: Value,
    /// Further ids by which others may refer to it.
    pub aliases: Vec<String>,
    notes: Vec<(Status, String, String)>,
}

/// Of a string, a number or a flag. Run:ai writes the same id as a number here and as text there.
pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(_) | Value::Bool(_) => value.to_string(),
        _ => String::new(),
    }
}

pub fn id_of(object: &Value) -> String {
    [&object["meta"]["id"], &object["uuid"], &object["id"]]
        .into_iter()
        .map(text)
        .find(|id| !id.is_empty())
        .unwrap_or_default()
}

/// Null if it is not there.
pub fn take(from: &mut Value, key: &str) -> Value {
    from.as_object_mut().and_then(|all| all.shift_remove(key)).unwrap_or_default()
}

/// A single value stands for a list of one.
pub fn items(value: Value) -> Vec<Value> {
    match value {
        Value::Array(all) => all,
        Value::Null => Vec::new(),
        only => vec![only],
    }
}

/// An object's fields, or else none.
pub fn fields(value: Value) -> Value {
    if value.is_object() { value } else { Value::Object(Default::default()) }
}

/// Takes away the fields that say nothing. A variable's `value` may be empty and mean it.
pub fn prune(value: &mut Value) {
    match value {
        Value::Array(all) => all.iter_mut().for_each(prune),
        Value::Object(all) => all.retain(|key, own| {
            prune(own);
            match own {
                Value::Null => false,
                Value::String(text) => !text.is_empty() || key == "value",
                Value::Array(all) => !all.is_empty(),
                Value::Object(all) => !all.is_empty(),
                _ => true,
            }
        }),
        _ => {}
    }
}

pub fn path_to(above: &str, key: &str) -> String {
    if above.is_empty() { key.into() } else { format!("{above}.{key}") }
}

pub fn node(value: &Value) -> Result<Node, Refusal> {
    let parsed =
        allot_documents::parse(value.to_string().as_bytes(), allot_bus_schemas::limits::MIB);
    let first = parsed.map_err(|problem| problem.refusal)?.pop();
    first.ok_or_else(|| Refusal::invalid("it is missing; save the whole object"))
}

pub fn read<T: DeserializeOwned>(value: &Value) -> Result<T, Refusal> {
    node(value)?.read().map_err(|problem| problem.refusal)
}

impl Draft {
    pub fn new(sort: Sort, body: Value) -> Self {
        let (id, mut body) = (id_of(&body), fields(body));
        let meta = take(&mut body, "meta");
        meta.as_object().into_iter().flatten().for_each(|(key, value)| body[key] = value.clone());
        let names = ["name", "username", "subjectId"].map(|key| text(&body[key]));
        let name = names.into_iter().find(|name| !name.is_empty()).unwrap_or_else(|| id.clone());
        let object = Object { kind: format!("{sort:?}"), name, scope: String::new() };
        Self { sort, id, object, body, aliases: Vec::new(), notes: Vec::new() }
    }

    pub fn take(&mut self, key: &str) -> Value {
        take(&mut self.body, key)
    }

    pub fn take_text(&mut self, key: &str) -> String {
        text(&self.take(key))
    }

    pub fn note(&mut self, status: Status, field: &str, message: &str) {
        self.notes.push((status, field.into(), message.into()));
    }

    /// In lower case, with a hyphen for each run of what a name here cannot have.
    pub fn name(&mut self) -> String {
        let stated = text(&self.body["name"]);
        let name = plain_name(&stated);
        if name != stated {
            let message =
                "names here are lower-case letters, digits and hyphens; use the new one in scripts";
            self.note(Status::Changed, &format!("now {name}"), message);
        }
        name
    }

    /// Reports all that is still in a part of it.
    pub fn leave(&mut self, path: &str, rest: &Value) {
        for (key, value) in rest.as_object().into_iter().flatten() {
            if !NO_LOSS.contains(&(key, &text(value))) {
                self.note(Status::LeftOut, &path_to(path, key), NO_SUCH_FIELD);
            }
        }
    }

    /// Takes away what the JSON Schema does not have, and reports it.
    pub fn sift(&mut self, path: &str, value: &mut Value, schema: &Value) {
        match (value, schema["properties"].as_object()) {
            (Value::Array(all), _) => {
                all.iter_mut().for_each(|own| self.sift(path, own, &schema["items"]))
            }
            (Value::Object(all), Some(known)) => {
                let (kept, rest) =
                    std::mem::take(all).into_iter().partition(|(key, _)| known.contains_key(key));
                *all = kept;
                self.leave(path, &Value::Object(rest));
                all.iter_mut()
                    .for_each(|(key, own)| self.sift(&path_to(path, key), own, &known[key]));
            }
            _ => {}
        }
    }

    /// Those of its own fields that the JSON Schema has.
    pub fn take_known(&mut self, schema: &Value) -> Value {
        let keys = schema["properties"].as_object().into_iter().flatten().map(|(key, _)| key);
        let mut known: Value = keys.map(|key| (key.clone(), self.take(key))).collect();
        prune(&mut known);
        self.sift("", &mut known, schema);
        known
    }

    /// Of an object that has been carried over.
    pub fn into_notes(mut self) -> Vec<Note> {
        let mut rest = self.body.take();
        BOOKKEEPING.split(' ').for_each(|key| drop(take(&mut rest, key)));
        self.leave("", &rest);
        self.notes.sort();
        self.notes.dedup();
        let note = |(status, field, message): &(_, String, String)| {
            Note::new(*status, self.object.clone(), field, message)
        };
        self.notes.iter().map(note).collect()
    }
}

/// What is not ASCII stays, so that such a name is refused and not garbled.
pub fn plain_name(name: &str) -> String {
    let name = name.to_lowercase();
    let is_mark = |c: char| c.is_whitespace() || c.is_ascii_punctuation();
    let is_plain = name.chars().all(|c| c == '-' || !is_mark(c));
    let words = name.split(is_mark).filter(|word| !word.is_empty());
    if is_plain { name.clone() } else { words.collect::<Vec<_>>().join("-") }
}
