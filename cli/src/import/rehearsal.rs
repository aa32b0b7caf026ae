//! A cluster in memory, to which each document is applied as `allot apply` would.

use allot_bus_schemas::{ActionResult, ActorType, Command, Refusal};
use allot_domain::{Context, State, Transaction, access::Sender, begin_log, check_form, decide};
use serde_json::Value;

use super::{
    draft::{Draft, prune, take},
    report::Status,
};

/// Beyond so many refusals of its parts, a document is given up.
const MAX_SHED: usize = 100;

pub struct Rehearsal {
    state: State,
    admin: Sender,
}

pub struct Applied {
    pub yaml: String,
    pub results: Vec<ActionResult>,
}

impl Rehearsal {
    pub fn new() -> Result<Self, Refusal> {
        let mut tx = Transaction::by(ActorType::Control, State::default(), 0);
        begin_log(&mut tx, "")?;
        let admin = Sender::new(
            ActorType::User,
            tx.state.access.members.keys().next().map_or(0, |id| id.0),
        );
        Ok(Self { state: tx.state, admin })
    }

    /// It is read back from the very text that will be written.
    fn try_out(&self, document: &Value) -> Result<(State, Applied), Refusal> {
        let yaml = allot_documents::to_yaml(document)
            .map_err(|error| Refusal::invalid(error.to_string()))?;
        let mut command = Command::default();
        for manifest in allot_manifests::read(yaml.as_bytes()).map_err(|problem| problem.refusal)? {
            check_form(&manifest.action)?;
            command.cluster = manifest.cluster;
            command.actions.push(manifest.action);
        }
        let decision = decide(&self.state, &command, Context::unsealed(0, self.admin.clone()))?;
        Ok((decision.transaction.state, Applied { yaml, results: decision.results }))
    }

    pub fn apply(&mut self, document: &Value) -> Result<Applied, Refusal> {
        let (state, applied) = self.try_out(document)?;
        self.state = state;
        Ok(applied)
    }

    /// Takes away the refused parts that the object is better without than lost, and reports them.
    pub fn shed(&self, document: &mut Value, draft: &mut Draft) -> Result<(), Refusal> {
        for _ in 0..MAX_SHED {
            let Err(refusal) = self.try_out(document) else { break };
            let path = path_in(document, &refusal.field);
            let field = path.join(".");
            let (last, above) = match &path[..] {
                ["description" | "imposedAssets" | "minRuntime" | "permissionSets"]
                | ["schedulingRules" | "defaults" | "rules", _, ..] => {
                    (path[path.len() - 1], &path[..path.len() - 1])
                }
                _ => return Err(refusal),
            };
            let pointer =
                |path: &[&str]| path.iter().map(|key| format!("/{key}")).collect::<String>();
            let list = document
                .pointer(&pointer(&path))
                .and_then(Value::as_array)
                .cloned()
                .unwrap_or_default();
            let is_at_fault = |item: &Value| {
                let mut alone = document.clone();
                alone
                    .pointer_mut(&pointer(&path))
                    .into_iter()
                    .for_each(|own| *own = vec![item.clone()].into());
                self.try_out(&alone).is_err_and(|own| own == refusal)
            };
            let (field, place) = match list.iter().position(is_at_fault) {
                Some(place) => {
                    (format!("{field}[{}]", item_name(&list[place], place)), Some(place))
                }
                None => (field, None),
            };
            match (place, document.pointer_mut(&pointer(&path))) {
                (Some(place), Some(Value::Array(all))) if all.len() > 1 => drop(all.remove(place)),
                _ => drop(document.pointer_mut(&pointer(above)).map(|own| take(own, last))),
            }
            prune(document);
            draft.note(Status::LeftOut, &field, &refusal.message);
        }
        Ok(())
    }
}

/// As much of a refusal's field as leads through mappings of the document.
fn path_in<'a>(mut document: &Value, field: &'a str) -> Vec<&'a str> {
    let keys = field.split(['.', '[']).map_while(|key| {
        document = document.get(key)?;
        Some(key)
    });
    keys.collect()
}

fn item_name(item: &Value, place: usize) -> String {
    [item, &item["name"]]
        .into_iter()
        .find_map(Value::as_str)
        .map_or_else(|| place.to_string(), Into::into)
}
