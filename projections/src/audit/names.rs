//! The name, place and last values of every object that there has ever been, by id.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::LazyLock,
};

use allot_bus_schemas::Actor;
use allot_domain::access::{Level, Place, scope_text};
use serde::{Deserialize, Serialize};

use super::key;
use crate::{
    checked_db::{Batch, CheckedDb},
    facts::{Fields, Namer},
};

/// Sled's memory grows with its keys, so neighbours share one.
const IDS_PER_GROUP: u64 = 32;
const MAX_CACHED_GROUPS: usize = 1_000;

static UNKNOWN: LazyLock<Name> = LazyLock::new(Name::default);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Name {
    pub name: String,
    /// The scope that holds it, which for a scope is itself.
    pub scope: u64,
    /// A scope's level, and the scope above it.
    pub above: Option<(Level, u64)>,
    /// The user or service account that it is, or belongs to.
    pub owner: u64,
    pub fields: Fields,
    /// A login's: the type of its owner.
    pub owner_type: i32,
    /// The number of a workload that is a member of a set, whose name it has.
    pub member: Option<u32>,
}

impl Name {
    pub fn without_fields(&self) -> Self {
        Self { name: self.name.clone(), fields: Fields::new(), ..*self }
    }
}

pub struct Names {
    db: CheckedDb,
    groups: HashMap<u64, BTreeMap<u64, Name>>,
    unsaved_groups: BTreeSet<u64>,
    /// Kept for [`Self::flush`] to report, so that no entry is stored with a name missing.
    failure: Option<sled::Error>,
}

impl Names {
    pub fn new(db: &CheckedDb) -> Self {
        Self {
            db: db.clone(),
            groups: HashMap::new(),
            unsaved_groups: BTreeSet::new(),
            failure: None,
        }
    }

    pub fn learn(&mut self, id: u64, name: Name) {
        self.group(id / IDS_PER_GROUP).insert(id, name);
        self.unsaved_groups.insert(id / IDS_PER_GROUP);
    }

    pub fn get(&mut self, id: u64) -> &Name {
        self.group(id / IDS_PER_GROUP).get(&id).unwrap_or(&UNKNOWN)
    }

    fn group(&mut self, number: u64) -> &mut BTreeMap<u64, Name> {
        self.groups.entry(number).or_insert_with(|| {
            let stored = self
                .db
                .get(key(b"n", number))
                .map_err(|error| self.failure = Some(error))
                .ok()
                .flatten();
            stored.and_then(|bytes| rmp_serde::from_slice(&bytes).ok()).unwrap_or_default()
        })
    }

    pub fn learn_login(&mut self, login: &str, Actor { r#type, id }: Actor) {
        self.learn(id_of_login(login), Name { owner: id, owner_type: r#type, ..Name::default() });
    }

    /// Whose it is or was.
    pub fn owner_of_login(&mut self, login: &str) -> Actor {
        let name = self.get(id_of_login(login));
        Actor { r#type: name.owner_type, id: name.owner }
    }

    pub fn place(&mut self, mut scope: u64) -> Place {
        let mut place = Place::ACCOUNT;
        while let Some((level, above)) = self.get(scope).above {
            match level {
                Level::Project => place.project = scope,
                Level::Department => place.department = scope,
                Level::Cluster | Level::Account => place.cluster = scope,
            }
            scope = above;
        }
        place
    }

    pub fn flush(&mut self, batch: &mut Batch) -> anyhow::Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        for number in std::mem::take(&mut self.unsaved_groups) {
            batch.insert(key(b"n", number), rmp_serde::to_vec(self.group(number))?);
        }
        if self.groups.len() > MAX_CACHED_GROUPS {
            self.groups.clear();
        }
        Ok(())
    }
}

/// In the upper half of the ids, which the log's counter never reaches.
fn id_of_login(login: &str) -> u64 {
    u64::from_be_bytes(
        allot_event_log::hash(login.as_bytes()).first_chunk().copied().unwrap_or_default(),
    ) | 1 << 63
}

impl Namer for Names {
    fn name(&mut self, id: u64) -> String {
        self.get(id).name.clone()
    }

    fn scope(&mut self, id: u64) -> String {
        let place = self.place(id);
        scope_text(place.level(), &self.name(place.cluster), &self.name(id), false)
    }
}
