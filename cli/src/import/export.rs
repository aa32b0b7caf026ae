//! Reading the saved answers. An object is known by its shape, so files may have any names and come in any order.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use allot_bus_schemas::{Refusal, limits::MIB};
use allot_documents::Problem;
use serde_json::{Value, json};

use super::{
    draft::{Draft, prune, text},
    report::{Note, Object, Status},
};

const MAX_FILES: usize = 10_000;
const MAX_OBJECTS: usize = 100_000;
/// Of all the files together.
const MAX_BYTES: usize = 64 * MIB;

/// Each has the name of its kind of manifest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sort {
    Cluster,
    Topology,
    NodePool,
    Department,
    Project,
    Role,
    User,
    ServiceAccount,
    AccessRule,
    Credential,
    ComputeResource,
    Environment,
    DataSource,
    Template,
    Policy,
}

/// The keys under which answers have their lists, and what is in them if that is all of one sort.
const LISTS: [(&str, Option<Sort>); 9] = [
    ("networkTopologies", Some(Sort::Topology)),
    ("nodepools", Some(Sort::NodePool)),
    ("departments", Some(Sort::Department)),
    ("projects", Some(Sort::Project)),
    ("roles", Some(Sort::Role)),
    ("accessRules", Some(Sort::AccessRule)),
    ("policies", Some(Sort::Policy)),
    ("templates", Some(Sort::Template)),
    ("entries", None),
];

#[derive(Default)]
pub struct Export {
    objects: BTreeMap<Sort, Vec<Value>>,
    /// Where each that has an id is in its list.
    places: BTreeMap<(Sort, String), usize>,
    /// How many there are at the least, by what a page says of the pages after it, and that page's file.
    promised: BTreeMap<Sort, (u64, String)>,
    count: usize,
    pub notes: Vec<Note>,
}

fn sort_of(object: &Value) -> Option<Sort> {
    let (has, meta) = (|key| object.get(key).is_some(), &object["meta"]);
    Some(match meta["kind"].as_str() {
        Some("compute") => Sort::ComputeResource,
        Some("environment") => Sort::Environment,
        Some("workload-template") => Sort::Template,
        Some("accessKey" | "dockerRegistry" | "password" | "genericSecret" | "ngcApiKey") => {
            Sort::Credential
        }
        Some("s3" | "git" | "nfs" | "pvc" | "hostPath" | "config-map" | "secret-volume") => {
            Sort::DataSource
        }
        Some(_) => return None,
        None if meta.get("scopeType").is_some() => Sort::Template,
        None if has("meta") && (has("policy") || has("effective") || has("type")) => Sort::Policy,
        None if has("subjectId") => Sort::AccessRule,
        None if has("username") => Sort::User,
        None if has("permissions") || has("permissionSets") => Sort::Role,
        None if has("clientId") && has("enabled") => Sort::ServiceAccount,
        None if has("uuid") => Sort::Cluster,
        None if has("levels") => Sort::Topology,
        None if has("labelKey") || has("overProvisioningRatio") => Sort::NodePool,
        None if has("resources") && (has("parentId") || has("parent")) => Sort::Project,
        None if has("resources") && has("clusterId") => Sort::Department,
        None => return None,
    })
}

fn files_in(path: &Path) -> Result<Vec<PathBuf>, Refusal> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    let mut walk = ignore::WalkBuilder::new(path);
    for entry in walk.standard_filters(false).hidden(true).sort_by_file_name(Ord::cmp).build() {
        let path = entry
            .map_err(|error| Refusal::invalid(format!("{error}; check the path")))?
            .into_path();
        if path.is_file() && path.extension().is_some_and(|own| own.eq_ignore_ascii_case("json")) {
            files.push(path);
        }
        check_count(files.len(), MAX_FILES, "files")?;
    }
    if files.is_empty() {
        return Err(Refusal::invalid(format!(
            "{} has no .json file; name the folder with the answers",
            path.display()
        )));
    }
    Ok(files)
}

fn check_count(count: usize, most: usize, what: &str) -> Result<(), Refusal> {
    let problem = || {
        Refusal::too_large(format!(
            "the export has over {most} {what}; import one cluster at a time"
        ))
    };
    (count <= most).then_some(()).ok_or_else(problem)
}

impl Export {
    pub fn read(paths: &[PathBuf]) -> Result<Self, Refusal> {
        let (mut export, mut files, mut bytes) = (Self::default(), Vec::new(), 0);
        for path in paths {
            files.extend(files_in(path)?);
            check_count(files.len(), MAX_FILES, "files")?;
        }
        for path in files {
            let (source, file) = crate::input::open(&path)?;
            let whole = allot_documents::read_text(source, MAX_BYTES)
                .map_err(|problem| problem.in_file(&file))?;
            bytes += whole.len();
            check_count(bytes.div_ceil(MIB), MAX_BYTES / MIB, "MiB")?;
            if whole.trim().is_empty() {
                export.skip("File", &file, "it is empty; save it again");
            }
            for answer in serde_json::Deserializer::from_str(&whole).into_iter() {
                let malformed = |error: serde_json::Error| {
                    let message =
                        format!("this is not valid JSON: {error}; save the API's answer as it is");
                    Problem::invalid(error.line() as u32, message).in_file(&file)
                };
                export.add_answer(answer.map_err(malformed)?, None, &file)?;
            }
        }
        for (sort, (promised, file)) in std::mem::take(&mut export.promised) {
            if (export.objects.get(&sort).map_or(0, Vec::len) as u64) < promised {
                export.skip(
                    "File",
                    &file,
                    "its list goes on beyond what was saved; save the further pages, by offset",
                );
            }
        }
        Ok(export)
    }

    fn skip(&mut self, kind: &str, name: &str, message: &str) {
        let object = Object { kind: kind.into(), name: name.into(), ..Object::default() };
        self.notes.push(Note::new(Status::Skipped, object, "", message));
    }

    /// `stated` is the sort that the list around it has.
    fn add_answer(
        &mut self,
        mut answer: Value,
        stated: Option<Sort>,
        file: &str,
    ) -> Result<(), Refusal> {
        if let Value::Array(items) = answer {
            return items.into_iter().try_for_each(|item| self.add_answer(item, stated, file));
        }
        let is_list = |key| {
            answer.get("name").is_none() && answer.get(key).is_some_and(|own| !own.is_object())
        };
        if let Some((key, sort)) = LISTS.into_iter().find(|(key, _)| is_list(*key)) {
            let next = [&answer["next"], &answer["pagination"]["nextOffset"]]
                .into_iter()
                .find_map(Value::as_u64);
            let promised = answer["totalRecords"]
                .as_u64()
                .or(next.filter(|next| *next > 0).map(|n| n.saturating_add(1)));
            if let Some((sort, promised)) = sort.or_else(|| sort_of(&answer[key][0])).zip(promised)
            {
                let most = self.promised.entry(sort).or_default();
                *most = most.clone().max((promised, file.into()));
            }
            let items = answer[key].take();
            return if items.is_null() { Ok(()) } else { self.add_answer(items, sort, file) };
        }
        self.count += 1;
        check_count(self.count, MAX_OBJECTS, "objects")?;
        match (
            stated.or_else(|| sort_of(&answer)).filter(|_| answer.is_object()),
            answer["code"].as_u64(),
        ) {
            (Some(sort), _) => self.add(sort, answer),
            (None, Some(code)) => {
                let message = format!(
                    "it holds Run:ai's error {code}; save it again, as a system administrator"
                );
                self.skip("File", file, &message);
            }
            (None, None) => {
                let name =
                    [&answer["meta"]["name"], &answer["name"]].into_iter().find_map(Value::as_str);
                let name =
                    name.map_or_else(|| format!("in {file}"), |name| format!("{name} in {file}"));
                self.skip(
                    "Object",
                    &name,
                    "it is nothing that can be imported; docs/operators/import.md lists what is",
                );
            }
        }
        Ok(())
    }

    /// Pages overlap, and a policy or a role can be in two answers that each have part of it.
    fn add(&mut self, sort: Sort, mut object: Value) {
        prune(&mut object);
        let (id, all) = (super::draft::id_of(&object), self.objects.entry(sort).or_default());
        let place = if id.is_empty() {
            all.len()
        } else {
            *self.places.entry((sort, id)).or_insert(all.len())
        };
        match (all.get_mut(place), object) {
            (Some(Value::Object(first)), Value::Object(again)) => {
                for (key, value) in again {
                    first.entry(key).or_insert(value);
                }
            }
            (_, object) => all.push(object),
        }
    }

    pub fn take(&mut self, sort: Sort) -> Vec<Draft> {
        self.objects
            .remove(&sort)
            .into_iter()
            .flatten()
            .map(|body| Draft::new(sort, body))
            .collect()
    }

    /// If none was saved and all that is in a cluster is in the same, that one.
    pub fn clusters(&mut self) -> Vec<Draft> {
        let objects = self.objects.values().flatten();
        let named =
            objects.flat_map(|own| [&own["clusterId"], &own["meta"]["clusterId"]]).map(text);
        let mut named: BTreeSet<_> = named.filter(|id| !id.is_empty()).collect();
        match (self.take(Sort::Cluster), named.pop_first()) {
            (saved, Some(only)) if saved.is_empty() && named.is_empty() => {
                vec![Draft::new(Sort::Cluster, json!({"uuid": only}))]
            }
            (saved, _) => saved,
        }
    }
}
