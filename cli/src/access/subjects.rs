//! `allot user` and `allot service-account`. The cluster calls both kinds of account "subjects".

use allot_bus_schemas::{
    ActionResult, Answer, ApplySubject, EntityType, Named, SetSecret, SubjectView, UpdateSubject,
    action::Kind, credentials::ClientId,
};
use allot_client::secrets;
use clap::{Args, Subcommand};
use serde::Serialize;

use super::{login, rules::roles_of};
use crate::{
    objects::{self, Object},
    output::{self, Cell, Output, Rows},
    session::Session,
};

#[derive(Subcommand)]
pub enum UserVerb {
    /// Create a user, and print their temporary password
    #[command(
        after_help = "Example:\n  allot user create researcher@example.com --uid 1042 --gid 100"
    )]
    Create {
        #[command(flatten)]
        person: Person,
        /// Give the user no password, because they sign in through the identity provider
        #[arg(long)]
        sso: bool,
    },
    /// Change a user. Fields that you do not give keep their values
    Update {
        #[command(flatten)]
        person: Person,
        /// Unset the user's UID, GID and supplemental groups
        #[arg(long)]
        clear_ids: bool,
    },
    /// Give a user a temporary password, and revoke their sessions and access keys
    ResetPassword {
        /// The user's name
        name: String,
    },
    /// Change your password, and end your other sessions
    ChangePassword,
    #[command(flatten)]
    Common(Verb),
}

#[derive(Subcommand)]
pub enum ServiceAccountVerb {
    /// Create a service account, and print its client id and secret
    #[command(after_help = "Example:\n  allot service-account create ci")]
    Create(Details),
    /// Change a service account. Fields that you do not give keep their values
    Update {
        #[command(flatten)]
        details: Details,
        /// Unset the service account's UID, GID and supplemental groups
        #[arg(long)]
        clear_ids: bool,
    },
    /// Replace a service account's secret, print the new one, and end its sessions
    RotateSecret {
        /// The service account's name
        name: String,
    },
    #[command(flatten)]
    Common(Verb),
}

// Users and service accounts share these subcommands. A doc comment here would replace the
// descriptions of both commands in `--help`.
#[derive(Subcommand)]
pub enum Verb {
    /// Disable a user or service account: end its sessions, refuse new ones, close its public
    /// endpoints, and list its unfinished workloads
    Disable {
        /// The name of the user or service account
        name: String,
        /// Also suspend the workloads that it submitted
        #[arg(long)]
        stop_workloads: bool,
        /// Leave its models and published ports open to people outside their projects
        #[arg(long)]
        keep_endpoints: bool,
    },
    /// Let a disabled user or service account sign in again
    Enable {
        /// The name of the user or service account
        name: String,
    },
    #[command(flatten)]
    Read(objects::ReadVerb),
    /// Delete a user or service account with its access rules and keys, close its public endpoints,
    /// and list its unfinished workloads
    Delete {
        /// The name of the user or service account
        name: String,
        /// Also suspend the workloads that it submitted
        #[arg(long)]
        stop_workloads: bool,
    },
}

#[derive(Args)]
pub struct Person {
    #[command(flatten)]
    details: Details,
    /// The user's first name
    #[arg(long, value_name = "NAME")]
    first_name: Option<String>,
    /// The user's last name
    #[arg(long, value_name = "NAME")]
    last_name: Option<String>,
}

#[derive(Args)]
pub struct Details {
    /// The name of the user or service account. For a user this is usually an e-mail address
    name: String,
    /// The scope whose administrators manage the account [default: the widest scope that you
    /// administer]
    #[arg(long)]
    scope: Option<String>,
    /// A description for people to read
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// The Unix user id that the account's workloads run as
    #[arg(long)]
    uid: Option<u32>,
    /// The Unix group id that the account's workloads run as
    #[arg(long)]
    gid: Option<u32>,
    /// Additional Unix group ids for the account's workloads, separated by commas
    #[arg(long, value_name = "GIDS", value_delimiter = ',')]
    supplemental_groups: Vec<u32>,
}

impl From<Details> for Person {
    fn from(details: Details) -> Self {
        Self { details, first_name: None, last_name: None }
    }
}

impl Person {
    fn into_creation(self) -> ApplySubject {
        let Self { details, first_name, last_name } = self;
        ApplySubject {
            name: details.name,
            scope: details.scope.unwrap_or_default(),
            sso: false,
            disabled: None,
            first_name: first_name.unwrap_or_default(),
            last_name: last_name.unwrap_or_default(),
            description: details.description.unwrap_or_default(),
            uid: details.uid,
            gid: details.gid,
            supplemental_groups: details.supplemental_groups,
            create_only: true,
        }
    }

    fn into_update(self, clear_ids: bool) -> anyhow::Result<UpdateSubject> {
        let Self { details, first_name, last_name } = self;
        let changes = UpdateSubject {
            scope: details.scope.unwrap_or_default(),
            first_name,
            last_name,
            description: details.description,
            uid: details.uid,
            gid: details.gid,
            supplemental_groups: details.supplemental_groups,
            clear_ids,
            ..UpdateSubject::default()
        };
        anyhow::ensure!(
            changes != UpdateSubject::default(),
            "there is nothing to change; give a flag such as --uid"
        );
        Ok(UpdateSubject { name: details.name, ..changes })
    }
}

/// Returns the first result with the notes of all of them. Creating an account and setting its
/// secret are two actions, which are shown as one.
fn merge_results(results: Vec<ActionResult>) -> ActionResult {
    let notes = results.iter().flat_map(|result| result.notes.clone()).collect();
    ActionResult { notes, ..results.into_iter().next().unwrap_or_default() }
}

impl UserVerb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Common(verb) => {
                verb.run::<User>(session, output, Kind::UpdateUser, Kind::DeleteUser).await
            }
            Self::ChangePassword => login::change_password(session, output).await,
            Self::Update { person, clear_ids } => {
                let action = Kind::UpdateUser(person.into_update(clear_ids)?);
                output.result(&session.send([action]).await?)
            }
            Self::Create { person, sso: true } => {
                let action = Kind::ApplyUser(ApplySubject { sso: true, ..person.into_creation() });
                output.result(&session.send([action]).await?)
            }
            Self::Create { person, sso: false } => {
                let name = person.details.name.clone();
                let creation = Kind::ApplyUser(person.into_creation());
                issue_password(name, vec![creation], session, output).await
            }
            Self::ResetPassword { name } => issue_password(name, Vec::new(), session, output).await,
        }
    }
}

/// Sends `actions` and a new temporary password for the user as one command.
async fn issue_password(
    name: String,
    mut actions: Vec<Kind>,
    session: &Session,
    output: Output,
) -> anyhow::Result<()> {
    let password = secrets::new_password()?;
    actions.push(Kind::ResetPassword(SetSecret { name, hash: secrets::hash_password(&password)? }));
    let result = merge_results(session.send_with_secret(actions).await?);
    output.issued(&result, &[("temporaryPassword", password)])
}

impl ServiceAccountVerb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Common(verb) => {
                let update = Kind::UpdateServiceAccount;
                verb.run::<ServiceAccount>(session, output, update, Kind::DeleteServiceAccount)
                    .await
            }
            Self::Update { details, clear_ids } => {
                let update = Person::from(details).into_update(clear_ids)?;
                output.result(&session.send([Kind::UpdateServiceAccount(update)]).await?)
            }
            Self::Create(details) => {
                let name = details.name.clone();
                let creation = Kind::ApplyServiceAccount(Person::from(details).into_creation());
                issue_secret(name, vec![creation], session, output).await
            }
            Self::RotateSecret { name } => issue_secret(name, Vec::new(), session, output).await,
        }
    }
}

/// Sends `actions` and a new client secret for the service account as one command.
async fn issue_secret(
    name: String,
    mut actions: Vec<Kind>,
    session: &Session,
    output: Output,
) -> anyhow::Result<()> {
    let secret = secrets::new_secret(secrets::CLIENT_SECRET)?;
    actions.push(Kind::RotateSecret(SetSecret { name, hash: secrets::hash_secret(&secret) }));
    let result = merge_results(session.send_with_secret(actions).await?);
    let client_id = ClientId::ServiceAccount(result.id).text();
    output.issued(&result, &[("clientId", client_id), ("clientSecret", secret)])
}

impl Verb {
    async fn run<T: Object>(
        self,
        session: &Session,
        output: Output,
        update: fn(UpdateSubject) -> Kind,
        delete: fn(Named) -> Kind,
    ) -> anyhow::Result<()> {
        let disabling =
            |name| UpdateSubject { name, disabled: Some(true), ..UpdateSubject::default() };
        let actions = match self {
            Self::Read(verb) => return verb.run::<T>(session, output).await,
            Self::Enable { name } => {
                vec![update(UpdateSubject { disabled: Some(false), ..disabling(name) })]
            }
            Self::Disable { name, stop_workloads, keep_endpoints } => {
                vec![update(UpdateSubject { stop_workloads, keep_endpoints, ..disabling(name) })]
            }
            Self::Delete { name, stop_workloads: false } => vec![delete(Named { name })],
            Self::Delete { name, stop_workloads: true } => {
                // Only the last action's result is printed. So the endpoints are kept here and
                // closed by the deletion, whose notes about them the user then sees.
                let stop = UpdateSubject {
                    stop_workloads: true,
                    keep_endpoints: true,
                    ..disabling(name.clone())
                };
                vec![update(stop), delete(Named { name })]
            }
        };
        let results = session.send(actions).await?;
        let last = results.len().saturating_sub(1);
        output.result(&results[last..])
    }
}

#[derive(Serialize)]
struct User(SubjectView);

#[derive(Serialize)]
struct ServiceAccount(SubjectView);

impl Object for User {
    const TYPE: EntityType = EntityType::User;

    fn from_answer(answer: Answer) -> Vec<Self> {
        answer.users.into_iter().map(Self).collect()
    }

    fn describe(&self) -> String {
        describe("User", &self.0)
    }
}

impl Object for ServiceAccount {
    const TYPE: EntityType = EntityType::ServiceAccount;

    fn from_answer(answer: Answer) -> Vec<Self> {
        answer.service_accounts.into_iter().map(Self).collect()
    }

    fn describe(&self) -> String {
        describe("Service account", &self.0)
    }
}

fn full_name(view: &SubjectView) -> Cell {
    format!("{} {}", view.first_name, view.last_name).trim().into()
}

fn status(view: &SubjectView) -> Cell {
    let word = match view {
        SubjectView { disabled: true, .. } => "disabled",
        SubjectView { must_change_password: true, .. } => "temporary password",
        SubjectView { sso: false, has_secret: false, client_id: None, .. } => "no password",
        SubjectView { sso: false, has_secret: false, .. } => "no secret",
        _ => "active",
    };
    word.into()
}

fn describe(label: &str, view: &SubjectView) -> String {
    let facts = output::facts([
        (label, (&view.name).into()),
        ("Full name", full_name(view)),
        ("Description", (&view.description).into()),
        ("Client id", view.client_id.as_ref().into()),
        ("Single sign-on", Cell::yes_or_empty(view.sso)),
        ("Status", status(view)),
        ("Managed in", (&view.scope).into()),
        ("UID", view.runs_as_uid.into()),
        ("GID", view.gid.into()),
        ("Supplemental groups", Cell::joined(&view.supplemental_groups)),
        ("Groups", Cell::joined(&view.groups)),
        ("Warning", (&view.groups_warning).into()),
        ("Last sign-in", view.last_sign_in_at.map(Cell::Time).into()),
        ("Sessions", view.sessions.into()),
        ("Created by", (&view.created_by).into()),
        ("Created", Cell::Time(view.created_at)),
        ("Updated", Cell::Time(view.updated_at)),
    ]);
    if view.rules.is_empty() { facts } else { format!("{facts}\n\n{}", output::table(&view.rules)) }
}

impl Rows for User {
    const COLUMNS: &[&str] = &["name", "fullName", "type", "status", "lastSignIn", "roles"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let view = &self.0;
        let kind = if view.sso { "sso" } else { "local" };
        vec![vec![
            (&view.name).into(),
            full_name(view),
            kind.into(),
            status(view),
            view.last_sign_in_at.map(Cell::Time).into(),
            roles_of(&view.rules),
        ]]
    }
}

impl Rows for ServiceAccount {
    const COLUMNS: &[&str] = &["name", "clientId", "status", "lastSignIn", "roles"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let view = &self.0;
        vec![vec![
            (&view.name).into(),
            view.client_id.as_ref().into(),
            status(view),
            view.last_sign_in_at.map(Cell::Time).into(),
            roles_of(&view.rules),
        ]]
    }
}
