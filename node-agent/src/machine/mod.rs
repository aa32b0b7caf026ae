//! Finds out what the machine has besides its GPUs, from its files and its programs.

pub mod cdi;
pub mod device_files;
pub mod disk;
pub mod engine;
pub mod fabric;
pub mod networks;
pub mod nics;
pub mod numa;
pub mod pci;
pub mod programs;
pub mod storage_classes;

use std::{
    fs,
    path::{Path, PathBuf},
};

/// Lists a folder in no particular order. One that is missing or unreadable counts as empty,
/// because the folders read here exist only where the hardware or software does.
fn paths_in(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(folder) else { return Vec::new() };
    entries.flatten().map(|entry| entry.path()).collect()
}

/// Returns the sorted names of the entries that [`paths_in`] finds.
fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = paths_in(folder).iter().filter_map(|path| name_of(path)).collect();
    names.sort();
    names
}

fn name_of(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_str()?.to_owned())
}
