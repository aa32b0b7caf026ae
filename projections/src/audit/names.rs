//! The name, place and last values of every object that has ever existed, by id.
//!
//! Events refer to objects by id, and the history must name them even after they are deleted.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::LazyLock,
};

use allot_bus_schemas::Actor;
use allot_domain::access::{Level, Place, scope_text};
use serde::{Deserialize, Serialize};

use super::{NAMES_PREFIX, key};
use crate::{
    checked_db::{Batch, CheckedDb},
    facts::{Fields, Namer},
};

/// Sled's memory grows with its number of keys, so objects with consecutive ids share a key.
const IDS_PER_GROUP: u64 = 32;
const MAX_CACHED_GROUPS: usize = 1_000;

static UNKNOWN: LazyLock<Name> = LazyLock::new(Name::default);

/// What the history knows of one object. The order of the fields is part of the index's layout.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Name {
    pub name: String,
    /// The scope that contains the object. For a scope, this is its own id.
    pub scope: u64,
    /// For a scope, its level and the id of its parent.
    pub above: Option<(Level, u64)>,
    /// The user or service account that the object is, or belongs to.
    pub owner: u64,
    pub fields: Fields,
    /// For a login (a public key that stands for someone on the bus), the actor type of its owner.
    pub owner_type: i32,
    /// For a member of a set (a job of a sweep, or a replica of a served model), its number. A
    /// member has the name of its set.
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
    /// A failed read, which [`Self::flush`] reports so that no entry is stored without its names.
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

    /// Returns a blank name for an id that is unknown.
    pub fn get(&mut self, id: u64) -> &Name {
        self.group(id / IDS_PER_GROUP).get(&id).unwrap_or(&UNKNOWN)
    }

    fn group(&mut self, number: u64) -> &mut BTreeMap<u64, Name> {
        self.groups.entry(number).or_insert_with(|| {
            match self.db.get(key(NAMES_PREFIX, number)) {
                // The index's checksum and layout were checked when it was opened.
                Ok(Some(bytes)) => rmp_serde::from_slice(&bytes).unwrap_or_default(),
                Ok(None) => BTreeMap::new(),
                Err(error) => {
                    self.failure = Some(error);
                    BTreeMap::new()
                }
            }
        })
    }

    pub fn learn_login(&mut self, login: &str, Actor { r#type, id }: Actor) {
        self.learn(id_of_login(login), Name { owner: id, owner_type: r#type, ..Name::default() });
    }

    /// Returns whom the login belongs to, even if it has ended.
    pub fn owner_of_login(&mut self, login: &str) -> Actor {
        let name = self.get(id_of_login(login));
        Actor { r#type: name.owner_type, id: name.owner }
    }

    /// Finds the scope's project, department and cluster by walking up its parents.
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

    /// Adds the names that have changed to the batch.
    pub fn flush(&mut self, batch: &mut Batch) -> anyhow::Result<()> {
        if let Some(error) = self.failure.take() {
            return Err(error.into());
        }
        for number in std::mem::take(&mut self.unsaved_groups) {
            batch.insert(key(NAMES_PREFIX, number), rmp_serde::to_vec(self.group(number))?);
        }
        if self.groups.len() > MAX_CACHED_GROUPS {
            self.groups.clear();
        }
        Ok(())
    }
}

/// Derives an id for a login, which has none. Setting the top bit keeps it apart from the ids of
/// objects, whose counter never gets that far.
fn id_of_login(login: &str) -> u64 {
    let hash = allot_event_log::hash(login.as_bytes());
    let first_bytes = hash.first_chunk().copied().unwrap_or_default();
    u64::from_be_bytes(first_bytes) | (1 << 63)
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
