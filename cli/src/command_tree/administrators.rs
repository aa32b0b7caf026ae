//! The commands for people who manage teams, quotas and access.

use clap::Subcommand;

use super::Group;
use crate::{access, assets, clusters, history, output::Output, quotas, report, session::Session};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum AdministratorCommand {
    /// Manage projects and their quotas, and choose your default project
    #[command(alias = "projects")]
    Project(Group<quotas::ProjectVerb>),
    /// Manage departments and their quotas
    #[command(alias = "departments")]
    Department(Group<quotas::DepartmentVerb>),
    /// Manage the account's clusters, and choose your default cluster
    #[command(alias = "clusters")]
    Cluster(Group<clusters::Verb>),
    /// Manage policies: defaults and rules for workloads
    #[command(alias = "policies")]
    Policy(Group<assets::policies::Verb>),
    /// Manage users
    #[command(alias = "users")]
    User(Group<access::subjects::UserVerb>),
    /// Manage service accounts, which are identities for programs
    #[command(alias = "service-accounts")]
    ServiceAccount(Group<access::subjects::ServiceAccountVerb>),
    /// List roles, and manage custom roles
    #[command(alias = "roles")]
    Role(Group<access::roles::Verb>),
    /// Give roles to users, groups and service accounts, and take them away
    #[command(alias = "access-rules")]
    AccessRule(Group<access::rules::Verb>),
    /// Check who is allowed to do what, now or in the past
    Access(Group<access::check::Verb>),
    /// Manage the provider for single sign-on. `allot apply` creates it
    IdentityProvider(Group<access::provider::Verb>),
    /// Show and change the account's settings
    Settings(Group<access::settings::Verb>),
    /// Manage notification channels: webhooks, Slack and e-mail
    #[command(aliases = ["channels", "notification"])]
    Channel(Group<assets::channels::Verb>),
    /// Report who has used which resources
    Report(Group<report::Report>),
    /// Show what happened, who caused it, and why
    History(history::History),
    /// Show what changed between two log positions or times
    Diff(history::Diff),
    /// Run the scheduler on a scenario, or rerun history with other quotas or nodes
    #[cfg(feature = "server")]
    Simulate(crate::simulate::Simulate),
    /// Convert data that was exported from another system into manifests
    #[cfg(feature = "server")]
    Import(Group<crate::import::Source>),
}

impl AdministratorCommand {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Project(Group { verb }) => verb.run(session, output).await,
            Self::Department(Group { verb }) => verb.run(session, output).await,
            Self::Cluster(Group { verb }) => verb.run(session, output).await,
            Self::Policy(Group { verb }) => verb.run(session, output).await,
            Self::User(Group { verb }) => verb.run(session, output).await,
            Self::ServiceAccount(Group { verb }) => verb.run(session, output).await,
            Self::Role(Group { verb }) => verb.run(session, output).await,
            Self::AccessRule(Group { verb }) => verb.run(session, output).await,
            Self::Access(Group { verb }) => verb.run(session, output).await,
            Self::IdentityProvider(Group { verb }) => verb.run(session, output).await,
            Self::Settings(Group { verb }) => verb.run(session, output).await,
            Self::Channel(Group { verb }) => verb.run(session, output).await,
            Self::Report(Group { verb }) => verb.run(session, output).await,
            Self::History(history) => history.run(session, output).await,
            Self::Diff(diff) => diff.run(session, output).await,
            #[cfg(feature = "server")]
            Self::Simulate(simulate) => simulate.run(session, output).await,
            #[cfg(feature = "server")]
            Self::Import(Group { verb }) => verb.run(session, output).await,
        }
    }
}
