//! Reads files and folders of manifests into actions. Each action remembers where it came from, so
//! that a refusal can name the file and line.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    rc::Rc,
};

use allot_bus_schemas::{Action, Refusal, action::Kind};
use allot_domain::check_form;
use allot_manifests::Manifest;

use crate::{
    input::{self, cannot_open},
    output,
};

/// This limit stops a mistaken path, such as a home folder, from being read in full.
const MAX_FILES: usize = 10_000;

const MANIFEST_EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// An action to send, with the manifest that it came from, if any.
pub struct Item {
    pub action: Action,
    /// The cluster that the manifest names. It is empty for the session's cluster.
    pub cluster: String,
    source: Option<Source>,
}

struct Source {
    manifest: Manifest,
    file_name: Rc<str>,
}

impl Item {
    /// Wraps an action that did not come from a file.
    pub fn generated(action: Kind) -> Self {
        Self { action: action.into(), cluster: String::new(), source: None }
    }

    /// Returns the manifest's `metadata.generateName`.
    pub fn name_prefix(&self) -> Option<&str> {
        self.source.as_ref()?.manifest.name_prefix.as_deref()
    }

    /// Adds this item's file and line to a refusal.
    pub fn locate(&self, refusal: Refusal) -> Refusal {
        match &self.source {
            Some(source) => source.manifest.locate(refusal).in_file(&source.file_name),
            None => refusal,
        }
    }
}

/// Returns the item that a refusal is about. `sent` must be the items of the refused command.
pub fn refused_item<'a>(sent: &'a [Item], refusal: &Refusal) -> Option<&'a Item> {
    sent.get(refusal.action? as usize)
}

/// Adds the file and line of the refused item to a refusal.
pub fn locate(sent: &[Item], refusal: Refusal) -> Refusal {
    match refused_item(sent, &refusal) {
        Some(item) => item.locate(refusal),
        None => refusal,
    }
}

/// Reads a file, checks the form of each manifest, and prints their warnings.
pub fn read_file(path: &Path) -> Result<Vec<Item>, Refusal> {
    let (reader, file_name) = input::open(path)?;
    let file_name = Rc::<str>::from(file_name);
    let manifests = allot_manifests::read(reader).map_err(|problem| problem.in_file(&file_name))?;
    let mut items = Vec::new();
    for mut manifest in manifests {
        check_form(&manifest.action)
            .map_err(|refusal| manifest.locate(refusal).in_file(&file_name))?;
        for warning in &manifest.warnings {
            output::note(&format!("warning: {file_name}: {warning}"));
        }
        items.push(Item {
            action: std::mem::take(&mut manifest.action),
            cluster: manifest.cluster.clone(),
            source: Some(Source { manifest, file_name: file_name.clone() }),
        });
    }
    Ok(items)
}

/// Reads every manifest in and beneath a folder. The files have no meaningful order, so the items
/// are sorted to put each object after everything that it could refer to.
pub fn read_folder(folder: &Path) -> Result<Vec<Item>, Refusal> {
    let mut items = Vec::new();
    for path in find_manifest_files(folder)? {
        items.extend(read_file(&path)?);
    }
    items.sort_by_key(|item| dependency_rank(&item.action));
    Ok(items)
}

fn find_manifest_files(root: &Path) -> Result<BTreeSet<PathBuf>, Refusal> {
    let mut files = BTreeSet::new();
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(&folder).map_err(|error| cannot_open(&folder, &error))? {
            let entry = entry.map_err(|error| cannot_open(&folder, &error))?;
            let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
            if is_hidden {
                continue;
            }
            let path = entry.path();
            if entry.file_type().is_ok_and(|file_type| file_type.is_dir()) {
                folders.push(path);
            } else if has_manifest_extension(&path) {
                files.insert(path);
            }
            if files.len() > MAX_FILES {
                return Err(Refusal::too_large(format!(
                    "the folder has over {MAX_FILES} manifest files; apply part of it"
                )));
            }
        }
    }
    Ok(files)
}

fn has_manifest_extension(path: &Path) -> bool {
    let Some(extension) = path.extension() else { return false };
    MANIFEST_EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// An object can refer only to objects of a lower rank.
fn dependency_rank(action: &Action) -> u8 {
    match &action.kind {
        Some(
            Kind::ApplyCluster(_)
            | Kind::ApplySettings(_)
            | Kind::ApplyIdentityProvider(_)
            | Kind::ApplyRole(_),
        ) => 0,
        Some(Kind::ApplyTopology(_)) => 1,
        Some(Kind::ApplyNodePool(_)) => 2,
        Some(Kind::ApplyDepartment(_)) => 3,
        Some(Kind::ApplyProject(_)) => 4,
        Some(Kind::ApplyUser(_) | Kind::ApplyServiceAccount(_)) => 5,
        Some(Kind::ApplyAsset(_)) => 6,
        Some(Kind::ApplyPolicy(_)) => 7,
        _ => 8,
    }
}
