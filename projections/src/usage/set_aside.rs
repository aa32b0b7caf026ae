//! Opens the usage history. It cannot be rebuilt, so a damaged store is moved aside, not deleted.

use std::{
    fs,
    path::{Path, PathBuf},
};

use allot_bus::clock::wall_clock;
use anyhow::Context;
use tokio::task::block_in_place;

use super::store::{MAX_TIER_BYTES, Store};
use crate::checked_db::{
    CheckedDb,
    inspection::{Condition, inspect},
};

/// A folder that is set aside gets this suffix, followed by the time.
const DAMAGED_SUFFIX: &str = ".damaged-";

/// A disk that keeps damaging files must not fill up with damaged stores. At most this many are
/// kept: the newest store and the oldest ones, since the oldest store has the longest history.
const MAX_SET_ASIDE: usize = 3;

pub fn open(folder: &Path) -> anyhow::Result<Store> {
    let condition = inspect(folder)?;
    block_in_place(|| {
        if condition == Condition::Whole {
            return Store::open(CheckedDb::open(folder)?, MAX_TIER_BYTES);
        }
        let aside = set_aside(folder)?;
        let db = CheckedDb::open(folder)?;
        if condition == Condition::Incomplete {
            db.salvage_from(&aside)?;
        }
        Store::open(db, MAX_TIER_BYTES)
    })
}

fn set_aside(folder: &Path) -> anyhow::Result<PathBuf> {
    for surplus in damaged_folders(folder).iter().skip(MAX_SET_ASIDE - 1) {
        fs::remove_dir_all(surplus)
            .with_context(|| format!("cannot remove {}", surplus.display()))?;
    }
    let mut aside = folder.as_os_str().to_owned();
    aside.push(format!("{DAMAGED_SUFFIX}{}", wall_clock()));
    fs::rename(folder, &aside).context("it is damaged, and cannot be moved aside")?;
    Ok(aside.into())
}

/// Lists the folders that were set aside, oldest first.
fn damaged_folders(folder: &Path) -> Vec<PathBuf> {
    let Some(Ok(siblings)) = folder.parent().map(fs::read_dir) else { return Vec::new() };
    let prefix = format!("{}{DAMAGED_SUFFIX}", folder.display());
    let mut found: Vec<_> = siblings
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.to_string_lossy().starts_with(&prefix))
        .collect();
    found.sort();
    found
}

/// Returns a warning for each damaged store, for as long as its folder is there.
pub fn warnings(service: &str, folder: &Path) -> Vec<String> {
    let warning = |aside: &PathBuf| {
        format!(
            "the usage history of {service} was damaged, and is set aside in {}; `allot restore \
             BACKUP --usage-only` brings back what a backup has. Then delete that folder",
            aside.display()
        )
    };
    damaged_folders(folder).iter().map(warning).collect()
}
