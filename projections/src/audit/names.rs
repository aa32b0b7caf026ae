//! The name of every object that there has ever been, by id.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::key;

const MOST_CACHED: usize = 20_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Name {
    pub name: String,
    /// A workload's.
    pub project: Option<String>,
    pub is_department: bool,
}

impl Name {
    pub fn full(&self) -> String {
        self.project.as_ref().map_or_else(|| self.name.clone(), |project| format!("{project}/{}", self.name))
    }
}

pub struct Names {
    db: sled::Db,
    cache: HashMap<u64, Name>,
    unsaved: Vec<u64>,
    /// Kept for [`Self::flush`] to report, so that no entry is stored with a name missing.
    failure: Option<sled::Error>,
}

impl Names {
    pub fn new(db: &sled::Db) -> Self {
        Self { db: db.clone(), cache: HashMap::new(), unsaved: Vec::new(), failure: None }
    }

    pub fn learn(&mut self, id: u64, name: Name) {
        self.cache.insert(id, name);
        self.unsaved.push(id);
    }

    pub fn get(&mut self, id: u64) -> &Name {
        self.cache.entry(id).or_insert_with(|| {
            let stored = self.db.get(key(b"n", id)).map_err(|error| self.failure = Some(error)).ok().flatten();
            stored.and_then(|bytes| rmp_serde::from_slice(&bytes).ok()).unwrap_or_default()
        })
    }

    pub fn name(&mut self, id: u64) -> String {
        self.get(id).name.clone()
    }

    pub fn flush(&mut self, batch: &mut sled::Batch) -> anyhow::Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        for id in std::mem::take(&mut self.unsaved) {
            batch.insert(key(b"n", id), rmp_serde::to_vec(self.get(id))?);
        }
        if self.cache.len() > MOST_CACHED {
            self.cache.clear();
        }
        Ok(())
    }
}
