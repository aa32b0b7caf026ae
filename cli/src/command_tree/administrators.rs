//! The commands for people who manage teams, quotas and access.

use clap::Subcommand;

use crate::{access, assets, clusters, history, output::Output, quotas, report, session::Session};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum AdministratorCommand {
    /// Manage projects and their quotas, and choose your default project
    #[command(subcommand, alias = "projects")]
    Project(quotas::ProjectVerb),
    /// Manage departments and their quotas
    #[command(subcommand, alias = "departments")]
    Department(quotas::DepartmentVerb),
    /// Manage the account's clusters, and choose your default cluster
    #[command(subcommand, alias = "clusters")]
    Cluster(clusters::Verb),
    /// Manage policies: defaults and rules for workloads
    #[command(subcommand, alias = "policies")]
    Policy(assets::policies::Verb),
    /// Manage users
    #[command(subcommand, alias = "users")]
    User(access::subjects::UserVerb),
    /// Manage service accounts, which are identities for programs
    #[command(subcommand, alias = "service-accounts")]
    ServiceAccount(access::subjects::ServiceAccountVerb),
    /// List roles, and manage custom roles
    #[command(subcommand, alias = "roles")]
    Role(access::roles::Verb),
    /// Give roles to users, groups and service accounts, and take them away
    #[command(subcommand, alias = "access-rules")]
    AccessRule(access::rules::Verb),
    /// Check who is allowed to do what, now or in the past
    #[command(subcommand)]
    Access(access::check::Verb),
    /// Manage the provider for single sign-on. `allot apply` creates it
    #[command(subcommand)]
    IdentityProvider(access::provider::Verb),
    /// Show and change the account's settings
    #[command(subcommand)]
    Settings(access::settings::Verb),
    /// Manage notification channels: webhooks, Slack and e-mail
    #[command(subcommand, aliases = ["channels", "notification"])]
    Channel(assets::channels::Verb),
    /// Report who has used which resources
    #[command(subcommand)]
    Report(report::Report),
    /// Show what happened, who caused it, and why
    History(history::History),
    /// Show what changed between two log positions or times
    Diff(history::Diff),
    /// Run the scheduler on a scenario, or rerun history with other quotas or nodes
    #[cfg(feature = "server")]
    Simulate(crate::simulate::Simulate),
    /// Convert data that was exported from another system into manifests
    #[cfg(feature = "server")]
    #[command(subcommand)]
    Import(crate::import::Source),
}

impl AdministratorCommand {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Project(verb) => verb.run(session, output).await,
            Self::Department(verb) => verb.run(session, output).await,
            Self::Cluster(verb) => verb.run(session, output).await,
            Self::Policy(verb) => verb.run(session, output).await,
            Self::User(verb) => verb.run(session, output).await,
            Self::ServiceAccount(verb) => verb.run(session, output).await,
            Self::Role(verb) => verb.run(session, output).await,
            Self::AccessRule(verb) => verb.run(session, output).await,
            Self::Access(verb) => verb.run(session, output).await,
            Self::IdentityProvider(verb) => verb.run(session, output).await,
            Self::Settings(verb) => verb.run(session, output).await,
            Self::Channel(verb) => verb.run(session, output).await,
            Self::Report(report) => report.run(session, output).await,
            Self::History(history) => history.run(session, output).await,
            Self::Diff(diff) => diff.run(session, output).await,
            #[cfg(feature = "server")]
            Self::Simulate(simulate) => simulate.run(session, output).await,
            #[cfg(feature = "server")]
            Self::Import(source) => source.run(session, output).await,
        }
    }
}
