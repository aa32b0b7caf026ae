//! Where in the tree something is, and scopes as people write them.

use allot_bus_schemas::{DEFAULT, EntityType, Lineage, Refusal};
use serde::{Deserialize, Serialize};

use super::{Grants, Noun};
use crate::{
    ClusterId, DepartmentId, NodeId, PoolId, ProjectId, State, SubjectId, TopologyId, WorkloadId,
    assets,
};

/// Narrowest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Level {
    Project,
    Department,
    Cluster,
    Account,
}

/// A scope with the path that leads to it. The ids beneath it are 0.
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

    fn path(self) -> [u64; 3] {
        [self.project, self.department, self.cluster]
    }

    pub fn id(self) -> u64 {
        self.path().into_iter().find(|id| *id != 0).unwrap_or(0)
    }

    pub fn level(self) -> Level {
        let narrowest = self.path().into_iter().position(|id| id != 0);
        narrowest.map_or(Level::Account, |place| {
            [Level::Project, Level::Department, Level::Cluster][place]
        })
    }

    pub fn lineage(self) -> Option<Lineage> {
        let [project_id, department_id, cluster_id] = self.path().map(|id| (id != 0).then_some(id));
        Some(Lineage { cluster_id, department_id, project_id })
    }

    /// The account is its own.
    #[must_use]
    pub fn parent(self) -> Self {
        match self.level() {
            Level::Project => Self { project: 0, ..self },
            Level::Department => Self::of_cluster(self.cluster),
            Level::Cluster | Level::Account => Self::ACCOUNT,
        }
    }

    /// Nearest first, from itself to the account.
    pub fn and_above(self) -> Vec<Self> {
        std::iter::successors(Some(self), |place| (*place != Self::ACCOUNT).then(|| place.parent()))
            .collect()
    }

    /// A place contains itself.
    pub fn contains(self, other: Self) -> bool {
        self.path().into_iter().zip(other.path()).all(|(own, other)| own == 0 || own == other)
    }
}

impl State {
    /// Of the project, department or cluster with this id, or of the account for 0.
    pub fn place(&self, scope: u64) -> Option<Place> {
        if let Some(project) = self.projects.get(&ProjectId(scope)) {
            Some(Place {
                cluster: project.cluster_id,
                department: project.department_id,
                project: scope,
            })
        } else if let Some(department) = self.departments.get(&DepartmentId(scope)) {
            Some(Place { cluster: department.cluster_id, department: scope, project: 0 })
        } else {
            (scope == 0 || self.clusters.contains_key(&ClusterId(scope)))
                .then_some(Place::of_cluster(scope))
        }
    }

    /// What has lost its scope belongs to the account.
    pub fn place_or_account(&self, scope: u64) -> Place {
        self.place(scope).unwrap_or(Place::ACCOUNT)
    }

    /// The noun whose permissions guard the object with this id, and the scope that holds the object.
    pub fn guard_of(&self, id: u64) -> Option<(Noun, u64)> {
        let access = &self.access;
        let workload =
            || self.workloads.get(&WorkloadId(id)).map(|own| (Noun::Workloads, own.project().0));
        let member =
            |id| access.members.get(&SubjectId(id)).map(|own| (own.noun(), own.subject.scope_id));
        workload()
            .or_else(|| self.projects.get(&ProjectId(id)).map(|_| (Noun::Project, id)))
            .or_else(|| self.departments.get(&DepartmentId(id)).map(|_| (Noun::Department, id)))
            .or_else(|| self.clusters.get(&ClusterId(id)).map(|_| (Noun::Cluster, id)))
            .or_else(|| self.nodes.get(&NodeId(id)).map(|own| (Noun::Nodes, own.cluster.0)))
            .or_else(|| self.pools.get(&PoolId(id)).map(|own| (Noun::NodePools, own.cluster_id)))
            .or_else(|| {
                self.topologies.get(&TopologyId(id)).map(|own| (Noun::Topologies, own.cluster_id))
            })
            .or_else(|| access.join_tokens.get(&id).map(|own| (Noun::Nodes, own.cluster_id)))
            .or_else(|| member(id))
            .or_else(|| {
                self.assets
                    .get(&id)
                    .and_then(|own| Some((assets::noun_of(own.r#type())?, own.scope_id)))
            })
            .or_else(|| access.keys.get(&id).and_then(|own| member(own.key.user_id)))
            .or_else(|| access.rules.get(&id).map(|own| (Noun::AccessRules, own.scope_id)))
            .or_else(|| access.roles.get(&id).map(|_| (Noun::Roles, 0)))
            .or_else(|| {
                access
                    .provider
                    .as_ref()
                    .filter(|own| own.id == id)
                    .map(|_| (Noun::SecuritySettings, 0))
            })
    }

    pub fn cluster_name(&self, cluster: u64) -> &str {
        self.clusters.get(&ClusterId(cluster)).map_or("", |cluster| &cluster.name)
    }

    /// Among several clusters it names the cluster, so that it means the same whichever is the current one.
    pub fn scope_text(&self, place: Place) -> String {
        self.write_scope(place, self.clusters.len() > 1)
    }

    pub fn write_scope(&self, place: Place, with_default: bool) -> String {
        let department =
            self.departments.get(&DepartmentId(place.department)).map_or("", |own| &own.name);
        let project = self.project_name(ProjectId(place.project));
        let name = if project.is_empty() { department } else { project };
        scope_text(place.level(), self.cluster_name(place.cluster), name, with_default)
    }
}

/// `name` is the department's or the project's. The cluster `default` is left out of those, unless `with_default`.
pub fn scope_text(level: Level, cluster: &str, name: &str, with_default: bool) -> String {
    let word = if level == Level::Project { "project" } else { "department" };
    match level {
        Level::Account => "account".to_owned(),
        Level::Cluster => format!("cluster/{cluster}"),
        _ if cluster == DEFAULT && !with_default => format!("{word}/{name}"),
        _ => format!("{word}/{cluster}/{name}"),
    }
}

/// A scope that has been read, but not looked up.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    kind: EntityType,
    cluster: Option<&'a str>,
    name: &'a str,
}

impl<'a> Scope<'a> {
    pub fn read(text: &'a str) -> Result<Self, Refusal> {
        let parts: Vec<_> = text.trim().splitn(4, '/').collect();
        let kind = match parts[0].to_ascii_lowercase().as_str() {
            _ if parts.contains(&"") => EntityType::Unspecified,
            "account" => EntityType::Account,
            "cluster" => EntityType::Cluster,
            "department" => EntityType::Department,
            "project" => EntityType::Project,
            _ => EntityType::Unspecified,
        };
        match (kind, &parts[1..]) {
            (EntityType::Account, []) => Ok(Self { kind, cluster: None, name: "" }),
            (EntityType::Cluster, [name]) => Ok(Self { kind, cluster: Some(name), name }),
            (EntityType::Department | EntityType::Project, [name]) => {
                Ok(Self { kind, cluster: None, name })
            }
            (EntityType::Department | EntityType::Project, [cluster, name]) => {
                Ok(Self { kind, cluster: Some(cluster), name })
            }
            _ => Err(Refusal::invalid(format!(
                "{text:?} is not a scope; write account, cluster/NAME, department/NAME or project/NAME"
            ))),
        }
    }

    /// The name of its cluster, and the id of the narrowest of itself and that cluster that exists.
    pub(crate) fn locate(self, state: &State, current: &'a str) -> (&'a str, u64) {
        let name = self.cluster.unwrap_or(current);
        let cluster = state.find_cluster(name).unwrap_or_default().0;
        match self.kind {
            EntityType::Account => ("", 0),
            kind => (
                if name.is_empty() { DEFAULT } else { name },
                state.find(kind, cluster, self.name).unwrap_or(cluster),
            ),
        }
    }

    /// Its place in `state`. One that the caller may not know of is not found.
    pub fn find(
        self,
        state: &State,
        grants: &Grants,
        cluster: ClusterId,
    ) -> Result<Place, Refusal> {
        let cluster = self.cluster.map_or(Ok(cluster), |name| grants.find_cluster(state, name))?;
        match self.kind {
            EntityType::Account => Ok(Place::ACCOUNT),
            EntityType::Cluster => Ok(Place::of_cluster(cluster.0)),
            kind => Ok(state.place_or_account(grants.find(state, kind, cluster.0, self.name)?)),
        }
    }
}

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
