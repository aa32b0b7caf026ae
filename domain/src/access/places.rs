//! Where something is in the tree of account, clusters, departments and projects.
//!
//! Each of those is a scope. A scope has three forms: its id, which is 0 for the account; a
//! [`Place`], which also holds the ids above it; and a [`Scope`], the text that people write.

use allot_bus_schemas::{DEFAULT, EntityType, Lineage, Refusal};
use serde::{Deserialize, Serialize};

use super::{Grants, Noun};
use crate::{
    ClusterId, DepartmentId, NodeId, PoolId, ProjectId, State, SubjectId, TopologyId, WorkloadId,
    assets,
};

/// The levels of the tree. A wider level compares as greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Level {
    Project,
    Department,
    Cluster,
    Account,
}

/// The ids of a scope and of the scopes above it. The ids of the levels beneath it are 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub cluster: u64,
    pub department: u64,
    pub project: u64,
}

impl Place {
    pub const ACCOUNT: Self = Self { cluster: 0, department: 0, project: 0 };

    pub fn of_cluster(cluster: u64) -> Self {
        Self { cluster, ..Self::ACCOUNT }
    }

    pub fn id(self) -> u64 {
        match self.level() {
            Level::Project => self.project,
            Level::Department => self.department,
            Level::Cluster => self.cluster,
            Level::Account => 0,
        }
    }

    pub fn level(self) -> Level {
        if self.project != 0 {
            Level::Project
        } else if self.department != 0 {
            Level::Department
        } else if self.cluster != 0 {
            Level::Cluster
        } else {
            Level::Account
        }
    }

    /// Returns the place in the form that query replies use. The result is always `Some`, so that
    /// it can be assigned directly to a reply's optional field.
    pub fn lineage(self) -> Option<Lineage> {
        let non_zero = |id| if id == 0 { None } else { Some(id) };
        Some(Lineage {
            cluster_id: non_zero(self.cluster),
            department_id: non_zero(self.department),
            project_id: non_zero(self.project),
        })
    }

    /// Returns the place one level up. The account's parent is the account.
    #[must_use]
    pub fn parent(self) -> Self {
        match self.level() {
            Level::Project => Self { project: 0, ..self },
            Level::Department => Self::of_cluster(self.cluster),
            Level::Cluster | Level::Account => Self::ACCOUNT,
        }
    }

    /// Returns this place and each one above it, ending with the account.
    pub fn and_above(self) -> Vec<Self> {
        let mut places = vec![self];
        let mut place = self;
        while place != Self::ACCOUNT {
            place = place.parent();
            places.push(place);
        }
        places
    }

    /// Whether `other` is this place or lies beneath it.
    pub fn contains(self, other: Self) -> bool {
        let covers = |id, other_id| id == 0 || id == other_id;
        covers(self.cluster, other.cluster)
            && covers(self.department, other.department)
            && covers(self.project, other.project)
    }
}

impl State {
    /// Returns the place of the scope with this id, or `None` if there is no such scope.
    pub fn place(&self, scope: u64) -> Option<Place> {
        if let Some(project) = self.projects.get(&ProjectId(scope)) {
            Some(Place {
                cluster: project.cluster_id,
                department: project.department_id,
                project: scope,
            })
        } else if let Some(department) = self.departments.get(&DepartmentId(scope)) {
            Some(Place { cluster: department.cluster_id, department: scope, project: 0 })
        } else if scope == 0 {
            Some(Place::ACCOUNT)
        } else if self.clusters.contains_key(&ClusterId(scope)) {
            Some(Place::of_cluster(scope))
        } else {
            None
        }
    }

    /// Like [`Self::place`], but an object whose scope was deleted counts as the account's.
    pub fn place_or_account(&self, scope: u64) -> Place {
        self.place(scope).unwrap_or(Place::ACCOUNT)
    }

    /// Returns the noun whose permissions guard the object with this id, and the id of the scope in
    /// which they are needed. All ids come from one counter, so an id identifies its type too.
    pub fn permission_scope_of(&self, id: u64) -> Option<(Noun, u64)> {
        let access = &self.access;
        if let Some(workload) = self.workloads.get(&WorkloadId(id)) {
            Some((Noun::Workloads, workload.project().0))
        } else if self.projects.contains_key(&ProjectId(id)) {
            Some((Noun::Project, id))
        } else if self.departments.contains_key(&DepartmentId(id)) {
            Some((Noun::Department, id))
        } else if self.clusters.contains_key(&ClusterId(id)) {
            Some((Noun::Cluster, id))
        } else if let Some(node) = self.nodes.get(&NodeId(id)) {
            Some((Noun::Nodes, node.cluster.0))
        } else if let Some(pool) = self.pools.get(&PoolId(id)) {
            Some((Noun::NodePools, pool.cluster_id))
        } else if let Some(topology) = self.topologies.get(&TopologyId(id)) {
            Some((Noun::Topologies, topology.cluster_id))
        } else if let Some(token) = access.join_tokens.get(&id) {
            Some((Noun::Nodes, token.cluster_id))
        } else if let Some(member) = access.members.get(&SubjectId(id)) {
            Some((member.noun(), member.subject.scope_id))
        } else if let Some(asset) = self.assets.get(&id) {
            Some((assets::noun_of(asset.r#type())?, asset.scope_id))
        } else if let Some(stored) = access.keys.get(&id) {
            let user = access.members.get(&SubjectId(stored.key.user_id))?;
            Some((user.noun(), user.subject.scope_id))
        } else if let Some(rule) = access.rules.get(&id) {
            Some((Noun::AccessRules, rule.scope_id))
        } else if access.roles.contains_key(&id) {
            Some((Noun::Roles, 0))
        } else if access.provider.as_ref().is_some_and(|provider| provider.id == id) {
            Some((Noun::SecuritySettings, 0))
        } else {
            None
        }
    }

    /// Returns the cluster's name, or an empty string if there is no such cluster.
    pub fn cluster_name(&self, cluster: u64) -> &str {
        self.clusters.get(&ClusterId(cluster)).map_or("", |cluster| &cluster.name)
    }

    /// Writes a place as a scope. If there are several clusters, the text always names the cluster,
    /// so that it means the same whichever cluster its reader has selected.
    pub fn scope_text(&self, place: Place) -> String {
        self.write_scope(place, self.clusters.len() > 1)
    }

    /// Writes a place as a scope. See [`scope_text`] for `name_default_cluster`.
    pub fn write_scope(&self, place: Place, name_default_cluster: bool) -> String {
        let department = self.departments.get(&DepartmentId(place.department));
        let department_name = department.map_or("", |department| &department.name);
        let project_name = self.project_name(ProjectId(place.project));
        let name = if project_name.is_empty() { department_name } else { project_name };
        scope_text(place.level(), self.cluster_name(place.cluster), name, name_default_cluster)
    }
}

/// Writes a scope, such as `project/west/vision`. `name` is the department's or the project's name.
/// In the cluster `default` that is shortened to `project/vision`, unless `name_default_cluster`.
pub fn scope_text(level: Level, cluster: &str, name: &str, name_default_cluster: bool) -> String {
    let word = match level {
        Level::Account => return "account".to_owned(),
        Level::Cluster => return format!("cluster/{cluster}"),
        Level::Department => "department",
        Level::Project => "project",
    };
    if cluster == DEFAULT && !name_default_cluster {
        format!("{word}/{name}")
    } else {
        format!("{word}/{cluster}/{name}")
    }
}

/// A scope that has been parsed, but not yet looked up.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    kind: EntityType,
    /// `None` means the cluster that the request is addressed to.
    cluster: Option<&'a str>,
    name: &'a str,
}

impl<'a> Scope<'a> {
    pub fn read(text: &'a str) -> Result<Self, Refusal> {
        let invalid = || {
            Refusal::invalid(format!(
                "{text:?} is not a scope; write account, cluster/NAME, department/NAME or \
                 project/NAME"
            ))
        };
        let parts: Vec<_> = text.trim().splitn(4, '/').collect();
        if parts.contains(&"") {
            return Err(invalid());
        }
        let scope = |kind, cluster, name| Ok(Self { kind, cluster, name });
        match (parts[0].to_ascii_lowercase().as_str(), &parts[1..]) {
            ("account", []) => scope(EntityType::Account, None, ""),
            ("cluster", &[name]) => scope(EntityType::Cluster, Some(name), name),
            ("department", &[name]) => scope(EntityType::Department, None, name),
            ("department", &[cluster, name]) => scope(EntityType::Department, Some(cluster), name),
            ("project", &[name]) => scope(EntityType::Project, None, name),
            ("project", &[cluster, name]) => scope(EntityType::Project, Some(cluster), name),
            _ => Err(invalid()),
        }
    }

    /// Returns the cluster's name and the scope's id, under which a refusal is filed in the
    /// history. If the scope does not exist, the id is its cluster's. If the cluster does not exist
    /// either, the id is 0.
    pub(crate) fn locate(self, state: &State, current_cluster: &'a str) -> (&'a str, u64) {
        if self.kind == EntityType::Account {
            return ("", 0);
        }
        let cluster_name = match self.cluster.unwrap_or(current_cluster) {
            "" => DEFAULT,
            name => name,
        };
        let cluster_id = state.find_cluster(cluster_name).map_or(0, |id| id.0);
        (cluster_name, state.find(self.kind, cluster_id, self.name).unwrap_or(cluster_id))
    }

    /// Looks the scope up. One that is hidden from the caller is reported as not found.
    pub fn find(
        self,
        state: &State,
        grants: &Grants,
        current_cluster: ClusterId,
    ) -> Result<Place, Refusal> {
        let cluster = match self.cluster {
            Some(name) => grants.find_cluster(state, name)?,
            None => current_cluster,
        };
        match self.kind {
            EntityType::Account => Ok(Place::ACCOUNT),
            EntityType::Cluster => Ok(Place::of_cluster(cluster.0)),
            kind => Ok(state.place_or_account(grants.find(state, kind, cluster.0, self.name)?)),
        }
    }
}

/// Parses and looks up the text of a request's field `scope`.
pub fn find_scope(
    state: &State,
    grants: &Grants,
    cluster: ClusterId,
    text: &str,
) -> Result<Place, Refusal> {
    Scope::read(text)
        .and_then(|scope| scope.find(state, grants, cluster))
        .map_err(|refusal| refusal.within("scope"))
}
