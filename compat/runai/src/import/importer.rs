//! The state of an import: the manifests so far, and what each of Run:ai's ids has become.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{DEFAULT, Outcome, Refusal};
use allot_documents::to_yaml;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Imported,
    json::{fields, first_text, prune, read, text},
    object::{ObjectKind, RunaiObject},
    rehearsal::{Rehearsal, remove_refused_parts},
    report::{Note, ObjectName, Report, Status},
};
use crate::access::ScopeType;

/// What one of Run:ai's objects becomes.
pub enum Converted {
    Manifest(Value),
    /// The object needs no manifest, or can have none. Other objects may still refer to it, by the
    /// `name` in this value.
    ReferenceOnly(Value),
}

/// A refusal skips the object, and becomes a note in the report.
pub type Conversion = Result<Converted, Refusal>;

pub struct Importer {
    rehearsal: Box<dyn Rehearsal>,
    /// What each object has become, by its kind and its id or alias. A skipped object has `None`.
    by_id: BTreeMap<(ObjectKind, String), Option<Value>>,
    /// The objects that have a manifest. Two of Run:ai's names can become the same name in Allot.
    written: BTreeSet<ObjectName>,
    /// The default node pools of departments, by id. In Allot, their projects get them instead.
    pub department_pools: BTreeMap<String, Value>,
    /// The URLs and serving ports of environments, by id. In Allot, templates get them instead.
    pub environment_connections: BTreeMap<String, Value>,
    manifests: String,
    report: Report,
}

/// Makes a manifest with these fields, less the empty ones. `cluster` is needed only for an object
/// that belongs to a cluster and has no `scope`.
pub fn manifest(kind: ObjectKind, cluster: Option<&str>, content: &impl Serialize) -> Value {
    let mut manifest = json!({"kind": format!("{kind:?}"), "cluster": cluster});
    for (field, value) in fields(&json!(content)) {
        manifest[field] = value.clone();
    }
    prune(&mut manifest);
    manifest
}

fn name_of_manifest(manifest: &Value) -> ObjectName {
    let mut name =
        first_text(manifest, &["name", "workloadKind", "user", "group", "serviceAccount"]);
    let role = text(&manifest["role"]);
    if !role.is_empty() {
        name = format!("{name} as {role}");
    }
    let mut scope = text(&manifest["scope"]);
    let cluster = text(&manifest["cluster"]);
    if scope.is_empty() && !cluster.is_empty() {
        scope = format!("cluster/{cluster}");
    }
    ObjectName { kind: text(&manifest["kind"]), name, scope }
}

impl Importer {
    pub fn new(rehearsal: Box<dyn Rehearsal>, notes: Vec<Note>) -> Self {
        Self {
            rehearsal,
            by_id: BTreeMap::new(),
            written: BTreeSet::new(),
            department_pools: BTreeMap::new(),
            environment_connections: BTreeMap::new(),
            manifests: String::new(),
            report: Report { notes, ..Report::default() },
        }
    }

    /// Treats the export's only cluster as one that Allot already has. No manifest is written for
    /// it, so that its settings stay as they are.
    pub fn map_to_existing_cluster(
        &mut self,
        cluster: &RunaiObject,
        name: &str,
    ) -> Result<(), Refusal> {
        let manifest = manifest(ObjectKind::Cluster, None, &json!({"name": name}));
        self.rehearsal
            .apply(&to_yaml(&manifest)?)
            .map_err(|refusal| refusal.within("--cluster"))?;
        self.by_id.insert((ObjectKind::Cluster, cluster.id.clone()), Some(manifest));
        self.report.notes.push(Note::new(
            Status::Changed,
            cluster.reported_as.clone(),
            &format!("now {name}"),
            "an export's only cluster becomes the current one; name another with --cluster",
        ));
        Ok(())
    }

    pub fn import_all(
        &mut self,
        objects: Vec<RunaiObject>,
        convert: fn(&mut Self, &mut RunaiObject) -> Conversion,
    ) {
        for mut object in objects {
            let result = self.import(&mut object, convert);
            let ids = std::iter::once(&object.id).chain(&object.aliases);
            for id in ids.filter(|id| !id.is_empty()) {
                // If two objects share an alias, it means the first that was not skipped.
                let imported = self.by_id.entry((object.kind, id.clone())).or_default();
                if imported.is_none() {
                    *imported = result.as_ref().ok().cloned();
                }
            }
            match result {
                Ok(_) => self.report.notes.extend(object.into_notes()),
                Err(Refusal { field, message, .. }) => {
                    let note = Note::new(Status::Skipped, object.reported_as, &field, &message);
                    self.report.notes.push(note);
                }
            }
        }
    }

    fn import(
        &mut self,
        object: &mut RunaiObject,
        convert: fn(&mut Self, &mut RunaiObject) -> Conversion,
    ) -> Result<Value, Refusal> {
        if object.body.get("deletedAt").is_some() || object.body.get("deleteRequestedAt").is_some()
        {
            return Err(Refusal::invalid("it has been deleted in Run:ai; nothing is needed"));
        }
        match convert(self, object)? {
            Converted::Manifest(manifest) => self.write(manifest, object),
            Converted::ReferenceOnly(reference) => Ok(reference),
        }
    }

    /// Tries a manifest on the rehearsal, an in-memory cluster, and adds it to the output. Returns
    /// the manifest as it was written, which may be without some refused parts.
    fn write(&mut self, mut manifest: Value, object: &mut RunaiObject) -> Result<Value, Refusal> {
        let name = name_of_manifest(&manifest);
        let is_access_rule = manifest.get("role").is_some();
        if !is_access_rule && self.written.contains(&name) {
            return Err(Refusal::conflict(format!(
                "another has become {} already; rename one, and import again",
                name.name
            )));
        }

        let mut yaml = to_yaml(&manifest)?;
        let result = match self.rehearsal.apply(&yaml) {
            Ok(result) => result,
            Err(_) => {
                remove_refused_parts(&*self.rehearsal, &mut manifest, object)?;
                yaml = to_yaml(&manifest)?;
                self.rehearsal.apply(&yaml)?
            }
        };
        // The warnings of other kinds are only about nodes, which the rehearsal does not have.
        if object.kind == ObjectKind::Policy {
            for warning in &result.notes {
                let message = format!("{warning}; check that you can do without it");
                object.note(Status::LeftOut, "", &message);
            }
        }

        // Two legacy roles can become the same role, and so give a subject the same rule twice.
        let is_duplicate = is_access_rule && result.result() == Outcome::Unchanged;
        if !is_duplicate {
            self.manifests += &format!("---\n{yaml}");
            self.report.objects.push(name.clone());
            self.written.insert(name);
        }
        Ok(manifest)
    }

    /// Writes a manifest that `object` depends on and the export lacks. It is written only once.
    pub fn write_dependency(
        &mut self,
        kind: ObjectKind,
        content: &Value,
        object: &mut RunaiObject,
    ) -> Result<(), Refusal> {
        let name = text(&content["name"]);
        if !self.has_seen(kind, &name) {
            let written = self.write(manifest(kind, None, content), object)?;
            self.by_id.insert((kind, name), Some(written));
        }
        Ok(())
    }

    /// Whether an object with this id or alias has been imported or skipped.
    pub fn has_seen(&self, kind: ObjectKind, id: &str) -> bool {
        self.by_id.contains_key(&(kind, id.to_owned()))
    }

    /// Returns what the object with this id or alias has become.
    pub fn find(&self, kind: ObjectKind, id: &str) -> Result<&Value, Refusal> {
        let message = match self.by_id.get(&(kind, id.to_owned())) {
            Some(Some(imported)) => return Ok(imported),
            Some(None) => format!("the {kind:?} {id} was skipped; mend that, and import again"),
            None if id.is_empty() => format!("it names no {kind:?}; save the whole object"),
            None => format!("the {kind:?} {id} is not in the export; save it too"),
        };
        Err(Refusal::not_found(message))
    }

    /// Returns the name in Allot of the object with this id or alias.
    pub fn name_of(&self, kind: ObjectKind, id: &Value) -> Result<String, Refusal> {
        Ok(text(&self.find(kind, &text(id))?["name"]))
    }

    /// Takes an object's `clusterId`, and returns the cluster's name. Also records the cluster as
    /// the object's scope for the report.
    pub fn take_cluster(&self, object: &mut RunaiObject) -> Result<String, Refusal> {
        let cluster = self.name_of(ObjectKind::Cluster, &object.take("clusterId"))?;
        object.reported_as.scope = format!("cluster/{cluster}");
        Ok(cluster)
    }

    /// Takes an object's scope, and returns it as Allot writes it. Also records the scope for the
    /// report.
    pub fn take_scope(&self, object: &mut RunaiObject) -> Result<String, Refusal> {
        let scope = object.take("scope");
        let scope_type = object.take("scopeType");
        let scope_type = read(if scope.is_null() { &scope_type } else { &scope })
            .map_err(|refusal| refusal.within("scope"))?;
        let scope_id = object.take("scopeId");

        let path = |kind, level: &str| -> Result<String, Refusal> {
            // The id is in `scopeId`, or else in a field such as `projectId`.
            let id =
                if scope_id.is_null() { &object.body[format!("{level}Id")] } else { &scope_id };
            let target = self.find(kind, &text(id))?;
            let name = target["name"].as_str().unwrap_or(DEFAULT);
            Ok(match target["cluster"].as_str() {
                Some(cluster) => format!("{level}/{cluster}/{name}"),
                None => format!("{level}/{name}"),
            })
        };
        let scope = match scope_type {
            ScopeType::System | ScopeType::Tenant => "account".into(),
            ScopeType::Cluster => path(ObjectKind::Cluster, "cluster")?,
            ScopeType::Department => path(ObjectKind::Department, "department")?,
            ScopeType::Project => path(ObjectKind::Project, "project")?,
        };
        object.reported_as.scope.clone_from(&scope);
        Ok(scope)
    }

    pub fn finish(self) -> Imported {
        Imported { manifests: self.manifests, report: self.report }
    }
}
