//! The predefined roles, and the permission sets from which custom roles are made.

use std::sync::LazyLock;

use allot_bus_schemas::PredefinedRole;

use super::{
    Noun::{self, *},
    Permission, Permissions,
    Verb::*,
};

const WORKLOADS: &[Noun] = &[Workloads, Trainings, Workspaces, Inferences, Applications];
const ASSETS: &[Noun] = &[ComputeResources, Credentials, Environments, Registries, Templates];
const STORAGE: &[Noun] = &[DataSources, DataVolumes, PvcAssets, StorageClasses];

fn read(nouns: &[Noun]) -> Permissions {
    Permissions::of(&[Read], nouns)
}

fn edit(nouns: &[Noun]) -> Permissions {
    Permissions::of(&[Read, Create, Update, Delete], nouns)
}

/// The permissions to list clusters, departments, projects and pools.
fn view_tree() -> Permissions {
    read(&[ClustersMinimal, Department, Project, NodePoolsMinimal])
}

/// The permissions to see workloads, but not their output.
fn view_workloads() -> Permissions {
    view_tree() | read(WORKLOADS) | read(&[WorkloadProperties, UsersMinimal])
}

/// The permissions to submit and manage these kinds of workload, and to use assets in them.
fn run_workloads(kinds: &[Noun]) -> Permissions {
    view_workloads()
        | edit(kinds)
        | read(ASSETS)
        | read(STORAGE)
        | read(&[Policies])
        | on_workloads(&[Output, Exec])
}

fn on_workloads(verbs: &[super::Verb]) -> Permissions {
    Permissions::of(verbs, &[Workloads])
}

/// The named sets of permissions from which a custom role is put together.
pub static PERMISSION_SETS: LazyLock<Vec<(&str, Permissions)>> = LazyLock::new(|| {
    let nodes = read(&[Nodes, ClustersMinimal, NodePoolsMinimal]);
    let on_nodes = |verbs| nodes | Permissions::of(verbs, &[Nodes]);
    // To work with access rules, one must see the scopes, users, service accounts and roles that
    // the rules name.
    let rules = view_tree() | read(&[UsersMinimal, ServiceAccount, Roles]);
    vec![
        ("workloadReadAccess", view_workloads()),
        ("workloadOutputReadAccess", view_workloads() | on_workloads(&[Output])),
        ("workloadExecAccess", view_workloads() | on_workloads(&[Output, Exec])),
        ("workloadAdministerAccess", view_workloads() | on_workloads(&[Administer])),
        ("trainingEditAccess", run_workloads(&[Trainings])),
        ("workspaceEditAccess", run_workloads(&[Workspaces])),
        ("inferenceEditAccess", run_workloads(&[Inferences])),
        ("yamlWorkloadEditAccess", run_workloads(WORKLOADS)),
        ("workloadPropertiesReadAccess", read(&[WorkloadProperties])),
        ("workloadPropertiesEditAccess", edit(&[WorkloadProperties])),
        ("templatesReadAccess", view_tree() | read(ASSETS)),
        ("templatesEditAccess", view_tree() | edit(ASSETS)),
        ("dataAndStorageReadAccess", view_tree() | read(STORAGE)),
        ("dataAndStorageEditAccess", view_tree() | edit(STORAGE)),
        ("storageClassConfigurationEditAccess", edit(&[StorageClasses])),
        ("policiesReadAccess", view_tree() | read(&[Policies])),
        ("policiesEditAccess", view_tree() | edit(&[Policies])),
        ("projectsReadAccess", view_tree()),
        ("projectsEditAccess", view_tree() | edit(&[Project])),
        ("departmentsReadAccess", view_tree()),
        ("departmentsEditAccess", view_tree() | edit(&[Department])),
        ("quotaManagementDashboardReadAccess", view_tree() | read(&[NodePools])),
        ("clustersReadAccess", read(&[Cluster, ClustersMinimal])),
        ("clustersEditAccess", edit(&[Cluster]) | read(&[ClustersMinimal])),
        ("networkTopologyReadAccess", read(&[Topologies, ClustersMinimal, NodePoolsMinimal])),
        (
            "networkTopologyEditAccess",
            edit(&[Topologies]) | read(&[ClustersMinimal, NodePoolsMinimal]),
        ),
        ("nodePoolsReadAccess", nodes | read(&[NodePools, Topologies])),
        ("nodePoolsEditAccess", nodes | view_tree() | edit(&[NodePools]) | read(&[Topologies])),
        ("nodesReadAccess", nodes),
        ("nodesJoinAccess", on_nodes(&[Join])),
        ("nodesMaintenanceAccess", on_nodes(&[Cordon, Drain])),
        ("nodesEditAccess", on_nodes(&[Join, Cordon, Drain, Label, Delete])),
        ("usersReadAccess", read(&[Users, UsersMinimal])),
        ("usersEditAccess", edit(&[Users]) | read(&[UsersMinimal])),
        ("serviceAccountsReadAccess", read(&[ServiceAccount])),
        ("serviceAccountsEditAccess", edit(&[ServiceAccount])),
        ("accessKeysEditAccess", Permissions::of(&[Create], &[AccessKeys])),
        ("accessRulesReadAccess", rules | read(&[AccessRules])),
        ("accessRulesEditAccess", rules | edit(&[AccessRules])),
        ("rolesReadAccess", read(&[Roles])),
        ("rolesEditAccess", edit(&[Roles])),
        ("accountReadAccess", read(&[Tenant])),
        ("accountEditAccess", edit(&[Tenant])),
        ("settingsReadAccess", read(&[Settings])),
        ("settingsEditAccess", edit(&[Settings])),
        ("securitySettingsReadAccess", read(&[SecuritySettings])),
        ("securitySettingsEditAccess", edit(&[SecuritySettings])),
        ("brandingSettingsReadAccess", read(&[BrandingSettings])),
        ("brandingSettingsEditAccess", edit(&[BrandingSettings])),
        ("notificationSettingsReadAccess", read(&[NotificationSettings])),
        ("notificationSettingsEditAccess", edit(&[NotificationSettings])),
        ("eventHistoryReadAccess", read(&[EventsHistory])),
        ("backupAccess", Permissions::of(&[Create], &[Backups])),
    ]
});

/// Every permission that there is.
pub static EVERYTHING: LazyLock<Permissions> =
    LazyLock::new(|| PERMISSION_SETS.iter().map(|(_, set)| *set).collect());

/// Each predefined role, with its description and its permissions.
pub static PREDEFINED_ROLES: LazyLock<[(PredefinedRole, &str, Permissions); 9]> =
    LazyLock::new(|| {
        use PredefinedRole as Role;
        let baseline = view_workloads()
            | read(&[Tenant, Settings])
            | read(ASSETS)
            | read(STORAGE)
            | Permissions::of(&[Create], &[AccessKeys]);
        let machines = read(&[Nodes, NodePools, Topologies]);
        let practitioner =
            baseline | run_workloads(WORKLOADS) | edit(ASSETS) | edit(&[DataSources]);
        let manager = practitioner
            | edit(STORAGE)
            | edit(&[Policies, AccessRules])
            | read(&[SecuritySettings, Roles, ServiceAccount]);
        let project_administrator = manager | on_workloads(&[Administer]);
        let department_viewer = baseline
            | read(&[Policies, BrandingSettings, SecuritySettings, Cluster])
            | on_workloads(&[Output]);
        let auditor = EVERYTHING
            .iter()
            .filter(|Permission(_, verb)| *verb == Read)
            .map(|Permission(noun, _)| read(&[noun]))
            .collect();
        [
            (Role::SystemAdministrator, "Does everything", *EVERYTHING),
            (
                Role::DepartmentAdministrator,
                "Manages projects, their people and their work",
                project_administrator
                    | machines
                    | read(&[BrandingSettings])
                    | edit(&[Project, Users, ServiceAccount]),
            ),
            (
                Role::ProjectAdministrator,
                "Manages a project's access and work",
                project_administrator,
            ),
            (
                Role::Editor,
                "Manages departments, projects and access, and runs work",
                manager
                    | department_viewer
                    | machines
                    | edit(&[Department, Project])
                    | read(&[Users]),
            ),
            (Role::AiPractitioner, "Runs work", practitioner),
            (
                Role::DataAndStorageAdministrator,
                "Manages data sources and volumes",
                baseline | edit(STORAGE),
            ),
            (Role::DepartmentViewer, "Sees projects, work and its output", department_viewer),
            (
                Role::Viewer,
                "Sees nodes, projects, work and its output",
                department_viewer | machines,
            ),
            (Role::Auditor, "Sees everything but output, the whole history included", auditor),
        ]
    });

/// Finds a permission set by its name, in any letter case.
pub fn permission_set(name: &str) -> Option<&'static (&'static str, Permissions)> {
    PERMISSION_SETS.iter().find(|(set_name, _)| set_name.eq_ignore_ascii_case(name))
}
