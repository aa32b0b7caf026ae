//! Opening the usage history. It cannot be rebuilt, so a damaged store is moved aside rather than deleted.

use std::{
    fs,
    path::{Path, PathBuf},
};

use allot_bus::clock::wall_clock;
use anyhow::Context;
use tokio::task::block_in_place;

use super::store::{Store, TIER_BYTES};
use crate::checked_db::{
    CheckedDb,
    inspection::{Condition, inspect},
};

/// A folder that is set aside is named for the store, this, and the time.
const MARK: &str = ".damaged-";

/// A disk that keeps damaging files must not fill up with them. The first is kept too, since it has the longest history.
const MAX_SET_ASIDE: usize = 3;

pub fn open(folder: &Path) -> anyhow::Result<Store> {
    let condition = inspect(folder)?;
    block_in_place(|| {
        if condition == Condition::Whole {
            return Store::open(CheckedDb::open(folder)?, TIER_BYTES);
        }
        let aside = set_aside(folder)?;
        let db = CheckedDb::open(folder)?;
        if condition == Condition::Incomplete {
            db.salvage_from(&aside)?;
        }
        Store::open(db, TIER_BYTES)
    })
}

fn set_aside(folder: &Path) -> anyhow::Result<PathBuf> {
    for surplus in damaged_folders(folder).iter().skip(MAX_SET_ASIDE - 1) {
        fs::remove_dir_all(surplus)
            .with_context(|| format!("cannot remove {}", surplus.display()))?;
    }
    let mut aside = folder.as_os_str().to_owned();
    aside.push(format!("{MARK}{}", wall_clock()));
    fs::rename(folder, &aside).context("it is damaged, and cannot be moved aside")?;
    Ok(aside.into())
}

/// Oldest first.
fn damaged_folders(folder: &Path) -> Vec<PathBuf> {
    let prefix = format!("{}{MARK}", folder.display());
    let siblings = folder
        .parent()
        .and_then(|parent| fs::read_dir(parent).ok())
        .into_iter()
        .flatten()
        .flatten();
    let mut found: Vec<_> = siblings
        .map(|entry| entry.path())
        .filter(|path| path.to_string_lossy().starts_with(&prefix))
        .collect();
    found.sort();
    found
}

/// One for each damaged store, for as long as its folder is there.
pub fn warnings(service: &str, folder: &Path) -> Vec<String> {
    let warning = |aside: &PathBuf| {
        format!(
            "the usage history of {service} was damaged, and is set aside in {}; `allot restore BACKUP --usage-only` \
             brings back what a backup has. Then delete that folder",
            aside.display()
        )
    };
    damaged_folders(folder).iter().map(warning).collect()
}
