//! Looks up scopes. Run:ai identifies a scope by its type and an id, whereas Allot's queries and
//! commands use names.

use allot_bus_schemas::{EntityType, Lineage, Location, Refusal};
use allot_compat_runai::access::{ScopeId, ScopeType};

use super::{
    call::{Call, id_text},
    table::Outcome,
};

pub const SCOPE_PARAMETERS: [&str; 4] = ["scope", "clusterId", "departmentId", "projectId"];

/// The ids with which a request about an asset or a policy specifies a scope.
#[derive(Clone, Copy)]
pub struct ScopeIds<'a> {
    pub cluster_id: Option<&'a str>,
    pub department_id: Option<&'a str>,
    pub project_id: Option<&'a str>,
}

impl ScopeIds<'_> {
    /// Returns the field of the first specified id that differs from the one in `lineage`, which
    /// holds the ids of an object's cluster, department and project.
    fn first_mismatch(self, lineage: Option<Lineage>) -> Option<&'static str> {
        let lineage = lineage.unwrap_or_default();
        for (field, specified, actual) in [
            ("clusterId", self.cluster_id, lineage.cluster_id),
            ("departmentId", self.department_id, lineage.department_id),
            ("projectId", self.project_id, lineage.project_id),
        ] {
            if specified.is_some() && specified != id_text(actual).as_deref() {
                return Some(field);
            }
        }
        None
    }
}

impl Call {
    /// Finds a scope by the id that the request has in `field`. The account needs no id.
    pub async fn locate_scope(
        &self,
        scope_type: ScopeType,
        field: &str,
        id: &str,
    ) -> Outcome<Location> {
        let kind = match scope_type {
            ScopeType::System | ScopeType::Tenant => {
                return Ok(Location { scope: "account".into(), ..Location::default() });
            }
            ScopeType::Cluster => EntityType::Cluster,
            ScopeType::Department => EntityType::Department,
            ScopeType::Project => EntityType::Project,
        };
        self.locate_field(kind, field, id).await
    }

    /// Finds a scope by the one of `ids` that its type calls for, and checks the others.
    pub async fn resolve_scope(
        &self,
        scope_type: ScopeType,
        ids: ScopeIds<'_>,
    ) -> Outcome<Location> {
        let (field, id) = match scope_type {
            ScopeType::System | ScopeType::Tenant => ("", Some("")),
            ScopeType::Cluster => ("clusterId", ids.cluster_id),
            ScopeType::Department => ("departmentId", ids.department_id),
            ScopeType::Project => ("projectId", ids.project_id),
        };
        let Some(id) = id else {
            return Err(Refusal::invalid("it is missing; give the scope's id").within(field));
        };
        let location = self.locate_scope(scope_type, field, id).await?;

        // If an id that does not match the scope were ignored, the scope could be wider than the
        // caller meant.
        if let Some(field) = ids.first_mismatch(location.lineage) {
            let scope = &location.scope;
            let message =
                format!("the scope is {scope}, which is not within that; correct one of them");
            return Err(Refusal::invalid(message).within(field));
        }
        Ok(location)
    }

    /// Finds the scope that the query parameters specify.
    pub async fn queried_scope(&self) -> Outcome<Location> {
        let Some(scope_type) = self.queried_scope_type()? else {
            let message = "it is missing; give tenant, cluster, department or project";
            return Err(Refusal::invalid(message).within("scope"));
        };
        self.resolve_scope(scope_type, self.queried_ids()).await
    }

    /// Whether an object with this lineage passes the query's filters on its scope's type and ids.
    pub fn is_in_queried_scope(&self, lineage: Option<Lineage>) -> Outcome<bool> {
        let actual_type = ScopeId::of(lineage).scope_type;
        let has_type = match self.queried_scope_type()? {
            None => true,
            Some(ScopeType::System) => actual_type == ScopeType::Tenant,
            Some(wanted) => actual_type == wanted,
        };
        Ok(has_type && self.queried_ids().first_mismatch(lineage).is_none())
    }

    fn queried_scope_type(&self) -> Outcome<Option<ScopeType>> {
        let Some(word) = self.parameter("scope") else { return Ok(None) };
        serde_json::from_value(word.into()).map_err(|_| {
            Refusal::invalid("give tenant, cluster, department or project").within("scope")
        })
    }

    fn queried_ids(&self) -> ScopeIds<'_> {
        ScopeIds {
            cluster_id: self.parameter("clusterId"),
            department_id: self.parameter("departmentId"),
            project_id: self.parameter("projectId"),
        }
    }

    /// Checks a body's optional `clusterId` against the cluster of an object that it refers to.
    pub async fn check_cluster(&self, cluster_id: Option<&str>, object: &Location) -> Outcome<()> {
        if let Some(id) = cluster_id
            && !object.cluster.is_empty()
            && self.cluster_name(id).await? != object.cluster
        {
            let Location { name, cluster, .. } = object;
            let message = format!("{name} is in the cluster {cluster}; give its id");
            return Err(Refusal::invalid(message).within("clusterId"));
        }
        Ok(())
    }
}
