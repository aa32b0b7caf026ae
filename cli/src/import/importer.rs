//! The documents so far, and what each of Run:ai's ids has become.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{DEFAULT, Refusal};
use allot_gateway::bodies::ScopeType;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    draft::{Draft, prune, read, text},
    export::Sort,
    rehearsal::Rehearsal,
    report::{Note, Object, Report, Status},
};

/// What an object becomes.
pub enum Made {
    Document(Value),
    /// Others may refer to it by what this says, but it needs no manifest or can have none.
    Known(Value),
}

pub type Outcome = Result<Made, Refusal>;

pub struct Importer {
    rehearsal: Rehearsal,
    /// `None` for what was skipped.
    by_id: BTreeMap<(Sort, String), Option<Value>>,
    /// The kind, name and scope of each document.
    taken: BTreeSet<[String; 3]>,
    /// What an object cannot hold here, and those that refer to it can: an environment's URLs, a department's pools.
    pub handed_on: BTreeMap<(Sort, String), Value>,
    manifests: String,
    report: Report,
}

/// Only what belongs to a cluster, and states no scope, needs a `cluster`.
pub fn document(sort: Sort, cluster: Option<&str>, fields: &impl Serialize) -> Value {
    let mut all = json!({"kind": format!("{sort:?}"), "cluster": cluster});
    json!(fields)
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(key, value)| all[key] = value.clone());
    prune(&mut all);
    all
}

fn object_of(document: &Value) -> Object {
    let first =
        |keys: &[&str]| keys.iter().map(|key| text(&document[key])).find(|own| !own.is_empty());
    let name =
        first(&["name", "workloadKind", "user", "group", "serviceAccount"]).unwrap_or_default();
    Object {
        kind: text(&document["kind"]),
        name: first(&["role"]).map(|role| format!("{name} as {role}")).unwrap_or(name),
        scope: first(&["scope"])
            .or_else(|| Some(format!("cluster/{}", first(&["cluster"])?)))
            .unwrap_or_default(),
    }
}

impl Importer {
    pub fn new(notes: Vec<Note>) -> Result<Self, Refusal> {
        Ok(Self {
            rehearsal: Rehearsal::new()?,
            by_id: BTreeMap::new(),
            taken: BTreeSet::new(),
            handed_on: BTreeMap::new(),
            manifests: String::new(),
            report: Report { notes, ..Report::default() },
        })
    }

    /// The export's only cluster is one that Allot has already, and whose settings stay as they are.
    pub fn equate_cluster(&mut self, own: &Draft, name: &str) -> Result<(), Refusal> {
        let cluster = document(Sort::Cluster, None, &json!({"name": name}));
        self.rehearsal.apply(&cluster).map_err(|refusal| refusal.within("--cluster"))?;
        self.by_id.insert((Sort::Cluster, own.id.clone()), Some(cluster));
        let (field, remedy) = (format!("now {name}"), "name another with --cluster");
        let message = format!("an export's only cluster becomes the current one; {remedy}");
        self.report.notes.push(Note::new(Status::Changed, own.object.clone(), &field, &message));
        Ok(())
    }

    pub fn each(&mut self, drafts: Vec<Draft>, convert: fn(&mut Self, &mut Draft) -> Outcome) {
        for mut draft in drafts {
            let made = match draft.body.get("deletedAt").or(draft.body.get("deleteRequestedAt")) {
                Some(_) => {
                    Err(Refusal::invalid("it has been deleted in Run:ai; nothing is needed"))
                }
                None => convert(self, &mut draft).and_then(|made| match made {
                    Made::Document(own) => self.add(own, &mut draft),
                    Made::Known(own) => Ok(own),
                }),
            };
            for id in std::iter::once(&draft.id).chain(&draft.aliases).filter(|id| !id.is_empty()) {
                let known = self.by_id.entry((draft.sort, id.clone())).or_default();
                *known = known.take().or_else(|| made.as_ref().ok().cloned());
            }
            match made {
                Ok(_) => self.report.notes.extend(draft.into_notes()),
                Err(own) => self.report.notes.push(Note::new(
                    Status::Skipped,
                    draft.object,
                    &own.field,
                    &own.message,
                )),
            }
        }
    }

    /// Returns it as it is written.
    pub fn add(&mut self, mut document: Value, draft: &mut Draft) -> Result<Value, Refusal> {
        let object = object_of(&document);
        let key = [object.kind.clone(), object.name.clone(), object.scope.clone()];
        let is_rule = document.get("role").is_some();
        if !is_rule && self.taken.contains(&key) {
            let problem =
                format!("another has become {} already; rename one, and import again", object.name);
            return Err(Refusal::conflict(problem));
        }
        let applied = match self.rehearsal.apply(&document) {
            Ok(applied) => applied,
            Err(_) => self
                .rehearsal
                .shed(&mut document, draft)
                .and_then(|()| self.rehearsal.apply(&document))?,
        };
        let result = applied.results.into_iter().next().unwrap_or_default();
        // Other kinds warn only of the nodes that the rehearsal lacks.
        for warning in if draft.sort == Sort::Policy { &result.notes[..] } else { &[] } {
            draft.note(
                Status::LeftOut,
                "",
                &format!("{warning}; check that you can do without it"),
            );
        }
        // Two legacy roles can give one subject the same rule.
        if !is_rule || result.result() != allot_bus_schemas::Outcome::Unchanged {
            self.manifests += &format!("---\n{}", applied.yaml);
            self.report.objects.push(object);
            self.taken.insert(key);
        }
        Ok(document)
    }

    /// For what a document needs, and the export does not have.
    pub fn add_implied(
        &mut self,
        sort: Sort,
        document: Value,
        draft: &mut Draft,
    ) -> Result<(), Refusal> {
        let key = (sort, text(&document["name"]));
        if !self.by_id.contains_key(&key) {
            let added = self.add(document, draft)?;
            self.by_id.insert(key, Some(added));
        }
        Ok(())
    }

    pub fn has_seen(&self, sort: Sort, id: &str) -> bool {
        self.by_id.contains_key(&(sort, id.to_owned()))
    }

    pub fn find(&self, sort: Sort, id: &str) -> Result<&Value, Refusal> {
        let problem = match self.by_id.get(&(sort, id.to_owned())) {
            Some(Some(document)) => return Ok(document),
            Some(None) => format!("the {sort:?} {id} was skipped; mend that, and import again"),
            None if id.is_empty() => format!("it names no {sort:?}; save the whole object"),
            None => format!("the {sort:?} {id} is not in the export; save it too"),
        };
        Err(Refusal::not_found(problem))
    }

    pub fn name_of(&self, sort: Sort, id: &Value) -> Result<String, Refusal> {
        self.find(sort, &text(id)).map(|own| text(&own["name"]))
    }

    /// What belongs to a cluster is reported with it.
    pub fn cluster_of(&self, draft: &mut Draft) -> Result<String, Refusal> {
        let cluster = self.name_of(Sort::Cluster, &draft.take("clusterId"))?;
        draft.object.scope = format!("cluster/{cluster}");
        Ok(cluster)
    }

    /// Run:ai states a scope's id as `scopeId`, or under the name of its level.
    pub fn scope_of(&self, draft: &mut Draft) -> Result<String, Refusal> {
        let level =
            [draft.take("scope"), draft.take("scopeType")].into_iter().find(|own| !own.is_null());
        let level = read(&level.unwrap_or_default()).map_err(|refusal| refusal.within("scope"))?;
        let stated = draft.take("scopeId");
        let path = |sort, word: &str| {
            let own = self.find(
                sort,
                &text(if stated.is_null() { &draft.body[format!("{word}Id")] } else { &stated }),
            )?;
            let parts = [
                word,
                own["cluster"].as_str().unwrap_or_default(),
                own["name"].as_str().unwrap_or(DEFAULT),
            ];
            Ok::<_, Refusal>(
                parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/"),
            )
        };
        draft.object.scope = match level {
            ScopeType::System | ScopeType::Tenant => "account".into(),
            ScopeType::Cluster => path(Sort::Cluster, "cluster")?,
            ScopeType::Department => path(Sort::Department, "department")?,
            ScopeType::Project => path(Sort::Project, "project")?,
        };
        Ok(draft.object.scope.clone())
    }

    pub fn finish(self) -> (String, Report) {
        (self.manifests, self.report)
    }
}
