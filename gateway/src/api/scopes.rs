//! Run:ai names things and scopes by id, where the bus has names.

use allot_bus_schemas::{EntityType, Lineage, Location, Refusal};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{call::Call, table::Outcome};

/// Allot has one account, which Run:ai would call a tenant.
pub const TENANT_ID: u64 = 1;

pub fn read_id(text: &str) -> Outcome<u64> {
    text.trim().parse().map_err(|_| {
        Refusal::not_found(
            "that is none of Allot's ids, which are numbers; list them for their ids",
        )
    })
}

pub fn id_text(id: Option<u64>) -> Option<String> {
    id.map(|id| id.to_string())
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum ScopeType {
    /// The same as `tenant`.
    System,
    Tenant,
    Cluster,
    Department,
    Project,
}

impl ScopeType {
    /// With the scope's id.
    pub fn of(lineage: Option<Lineage>) -> (Self, u64) {
        let Lineage { cluster_id, department_id, project_id } = lineage.unwrap_or_default();
        let levels = [
            (Self::Project, project_id),
            (Self::Department, department_id),
            (Self::Cluster, cluster_id),
        ];
        levels
            .into_iter()
            .find_map(|(level, id)| Some((level, id?)))
            .unwrap_or((Self::Tenant, TENANT_ID))
    }
}

/// A scope as assets and policies state it.
pub struct Stated<'a> {
    pub scope: ScopeType,
    pub cluster_id: Option<&'a str>,
    pub department_id: Option<&'a str>,
    pub project_id: Option<&'a str>,
}

pub const SCOPE_PARAMETERS: [&str; 4] = ["scope", "clusterId", "departmentId", "projectId"];

impl Call {
    pub async fn scope(&self, scope: ScopeType, field: &str, id: &str) -> Outcome<Location> {
        let kind = match scope {
            ScopeType::System | ScopeType::Tenant => {
                return Ok(Location { scope: "account".into(), ..Location::default() });
            }
            ScopeType::Cluster => EntityType::Cluster,
            ScopeType::Department => EntityType::Department,
            ScopeType::Project => EntityType::Project,
        };
        self.locate_stated(kind, field, id).await
    }

    pub async fn stated_scope(&self, stated: Stated<'_>) -> Outcome<Location> {
        let (field, id) = match stated.scope {
            ScopeType::System | ScopeType::Tenant => ("", Some("")),
            ScopeType::Cluster => ("clusterId", stated.cluster_id),
            ScopeType::Department => ("departmentId", stated.department_id),
            ScopeType::Project => ("projectId", stated.project_id),
        };
        let id =
            id.ok_or_else(|| Refusal::invalid("it is missing; give the scope's id").within(field))?;
        let found = self.scope(stated.scope, field, id).await?;
        // An id that is passed over would leave it wider than was meant.
        let Lineage { cluster_id, department_id, project_id } = found.lineage.unwrap_or_default();
        let ids = [
            (stated.cluster_id, cluster_id),
            (stated.department_id, department_id),
            (stated.project_id, project_id),
        ];
        match SCOPE_PARAMETERS[1..]
            .iter()
            .zip(ids)
            .find(|(_, (stated, own))| stated.is_some() && *stated != id_text(*own).as_deref())
        {
            Some((field, _)) => Err(Refusal::invalid(format!(
                "the scope is {}, which is not within that; correct one of them",
                found.scope
            ))
            .within(field)),
            None => Ok(found),
        }
    }

    pub fn scope_in_query(&self) -> Outcome<Option<Stated<'_>>> {
        let wrong =
            |_| Refusal::invalid("give tenant, cluster, department or project").within("scope");
        let scope = self
            .parameter("scope")
            .map(|own| serde_json::from_value(own.into()))
            .transpose()
            .map_err(wrong)?;
        let [_, cluster_id, department_id, project_id] =
            SCOPE_PARAMETERS.map(|name| self.parameter(name));
        Ok(scope.map(|scope| Stated { scope, cluster_id, department_id, project_id }))
    }

    /// Whether something at this place is of the kind of scope, and within the ids, that the query names.
    pub fn is_in_queried_scope(&self, lineage: Option<Lineage>) -> Outcome<bool> {
        let Lineage { cluster_id, department_id, project_id } = lineage.unwrap_or_default();
        let mut ids = SCOPE_PARAMETERS[1..].iter().zip([cluster_id, department_id, project_id]);
        let level = self
            .scope_in_query()?
            .map(|own| if own.scope == ScopeType::System { ScopeType::Tenant } else { own.scope });
        Ok(level.is_none_or(|level| level == ScopeType::of(lineage).0)
            && ids.all(|(name, id)| {
                self.parameter(name).is_none_or(|wanted| id_text(id).as_deref() == Some(wanted))
            }))
    }

    /// A body may state the cluster beside the id of something that is in it.
    pub async fn check_cluster(&self, id: Option<&str>, found: &Location) -> Outcome<()> {
        let Some(id) = id.filter(|_| !found.cluster.is_empty()) else { return Ok(()) };
        if self.locate_stated(EntityType::Cluster, "clusterId", id).await?.name != found.cluster {
            return Err(Refusal::invalid(format!(
                "{} is in the cluster {}; give its id",
                found.name, found.cluster
            ))
            .within("clusterId"));
        }
        Ok(())
    }
}
