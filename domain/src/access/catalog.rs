//! The predefined roles, and the permission sets from which custom roles are made.

use std::sync::LazyLock;

use allot_bus_schemas::PredefinedRole;

use super::{
    Noun::{self, *},
    Permissions,
    Verb::*,
};

const WORK: &[Noun] = &[Workloads, Trainings, Workspaces, Inferences, Applications];
const TOOLS: &[Noun] = &[ComputeResources, Credentials, Environments, Registries, Templates];
const STORAGE: &[Noun] = &[DataSources, DataVolumes, PvcAssets, StorageClasses];

fn read(nouns: &[Noun]) -> Permissions {
    Permissions::of(&[Read], nouns)
}

fn edit(nouns: &[Noun]) -> Permissions {
    Permissions::of(&[Read, Create, Update, Delete], nouns)
}

/// What it takes to find one's way about the tree.
fn tree() -> Permissions {
    read(&[ClustersMinimal, Department, Project, NodePoolsMinimal])
}

fn watching() -> Permissions {
    tree() | read(WORK) | read(&[WorkloadProperties, UsersMinimal])
}

fn running(kinds: &[Noun]) -> Permissions {
    watching()
        | edit(kinds)
        | read(TOOLS)
        | read(STORAGE)
        | read(&[Policies])
        | on_workloads(&[Output, Exec])
}

fn on_workloads(verbs: &[super::Verb]) -> Permissions {
    Permissions::of(verbs, &[Workloads])
}

pub static PERMISSION_SETS: LazyLock<Vec<(&str, Permissions)>> = LazyLock::new(|| {
    let nodes = read(&[Nodes, ClustersMinimal, NodePoolsMinimal]);
    let on_nodes = |verbs| nodes | Permissions::of(verbs, &[Nodes]);
    let rules = tree() | read(&[UsersMinimal, ServiceAccount, Roles]);
    vec![
        ("workloadReadAccess", watching()),
        ("workloadOutputReadAccess", watching() | on_workloads(&[Output])),
        ("workloadExecAccess", watching() | on_workloads(&[Output, Exec])),
        ("workloadAdministerAccess", watching() | on_workloads(&[Administer])),
        ("trainingEditAccess", running(&[Trainings])),
        ("workspaceEditAccess", running(&[Workspaces])),
        ("inferenceEditAccess", running(&[Inferences])),
        ("yamlWorkloadEditAccess", running(WORK)),
        ("workloadPropertiesReadAccess", read(&[WorkloadProperties])),
        ("workloadPropertiesEditAccess", edit(&[WorkloadProperties])),
        ("templatesReadAccess", tree() | read(TOOLS)),
        ("templatesEditAccess", tree() | edit(TOOLS)),
        ("dataAndStorageReadAccess", tree() | read(STORAGE)),
        ("dataAndStorageEditAccess", tree() | edit(STORAGE)),
        ("storageClassConfigurationEditAccess", edit(&[StorageClasses])),
        ("policiesReadAccess", tree() | read(&[Policies])),
        ("policiesEditAccess", tree() | edit(&[Policies])),
        ("projectsReadAccess", tree()),
        ("projectsEditAccess", tree() | edit(&[Project])),
        ("departmentsReadAccess", tree()),
        ("departmentsEditAccess", tree() | edit(&[Department])),
        ("quotaManagementDashboardReadAccess", tree() | read(&[NodePools])),
        ("clustersReadAccess", read(&[Cluster, ClustersMinimal])),
        ("clustersEditAccess", edit(&[Cluster]) | read(&[ClustersMinimal])),
        ("networkTopologyReadAccess", read(&[Topologies, ClustersMinimal, NodePoolsMinimal])),
        (
            "networkTopologyEditAccess",
            edit(&[Topologies]) | read(&[ClustersMinimal, NodePoolsMinimal]),
        ),
        ("nodePoolsReadAccess", nodes | read(&[NodePools, Topologies])),
        ("nodePoolsEditAccess", nodes | tree() | edit(&[NodePools]) | read(&[Topologies])),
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
    LazyLock::new(|| PERMISSION_SETS.iter().fold(Permissions::NONE, |all, (_, set)| all | *set));

pub static PREDEFINED_ROLES: LazyLock<[(PredefinedRole, &str, Permissions); 9]> =
    LazyLock::new(|| {
        use PredefinedRole as Role;
        let anyone = watching()
            | read(&[Tenant, Settings])
            | read(TOOLS)
            | read(STORAGE)
            | Permissions::of(&[Create], &[AccessKeys]);
        let machines = read(&[Nodes, NodePools, Topologies]);
        let practitioner = anyone | running(WORK) | edit(TOOLS) | edit(&[DataSources]);
        let manager = practitioner
            | edit(STORAGE)
            | edit(&[Policies, AccessRules])
            | read(&[SecuritySettings, Roles, ServiceAccount]);
        let project_administrator = manager | on_workloads(&[Administer]);
        let department_viewer = anyone
            | read(&[Policies, BrandingSettings, SecuritySettings, Cluster])
            | on_workloads(&[Output]);
        let reading = EVERYTHING.iter().filter(|permission| permission.1 == Read);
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
                anyone | edit(STORAGE),
            ),
            (Role::DepartmentViewer, "Sees projects, work and its output", department_viewer),
            (
                Role::Viewer,
                "Sees nodes, projects, work and its output",
                department_viewer | machines,
            ),
            (
                Role::Auditor,
                "Sees everything but output, the whole history included",
                reading.fold(Permissions::NONE, |all, permission| all | read(&[permission.0])),
            ),
        ]
    });

/// In any letter case.
pub fn permission_set(name: &str) -> Option<&'static (&'static str, Permissions)> {
    PERMISSION_SETS.iter().find(|(own, _)| own.eq_ignore_ascii_case(name))
}
