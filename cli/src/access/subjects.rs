//! `allot user` and `allot service-account`.

use allot_bus_schemas::{
    ActionResult, Answer, ApplySubject, EntityType, Named, SetSecret, SubjectView, UpdateSubject,
    action::Kind, credentials::ClientId,
};
use allot_client::secrets;
use clap::{Args, Subcommand};
use serde::Serialize;

use super::{joined, login, rules::roles_of};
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
        /// They sign in through the identity provider, and get no password
        #[arg(long)]
        sso: bool,
    },
    /// Change a user. What is not given stays
    Update {
        #[command(flatten)]
        person: Person,
        /// Unset their UID, GID and supplemental groups
        #[arg(long)]
        clear_ids: bool,
    },
    /// Give a user a temporary password. Their sessions and access keys end
    ResetPassword { name: String },
    /// Change your own password. Your other sessions end
    ChangePassword,
    #[command(flatten)]
    Common(Verb),
}

#[derive(Subcommand)]
pub enum ServiceAccountVerb {
    /// Create a service account, and print its client id and secret
    #[command(after_help = "Example:\n  allot service-account create ci")]
    Create(Details),
    /// Change a service account. What is not given stays
    Update {
        #[command(flatten)]
        details: Details,
        /// Unset its UID, GID and supplemental groups
        #[arg(long)]
        clear_ids: bool,
    },
    /// Replace its secret, and print the new one. Its sessions end
    RotateSecret { name: String },
    #[command(flatten)]
    Common(Verb),
}

#[derive(Subcommand)]
pub enum Verb {
    /// End its sessions and refuse new ones, close its public endpoints, and list its unfinished work
    Disable {
        name: String,
        /// Suspend its workloads too
        #[arg(long)]
        stop_workloads: bool,
        /// Leave its models and published ports open to those outside their projects
        #[arg(long)]
        keep_endpoints: bool,
    },
    /// Let it sign in again
    Enable { name: String },
    #[command(flatten)]
    Read(objects::ReadVerb),
    /// Delete it with its rules and keys, close its public endpoints, and list its unfinished work
    Delete {
        name: String,
        /// Suspend its workloads too
        #[arg(long)]
        stop_workloads: bool,
    },
}

#[derive(Args)]
pub struct Person {
    #[command(flatten)]
    details: Details,
    #[arg(long, value_name = "NAME")]
    first_name: Option<String>,
    #[arg(long, value_name = "NAME")]
    last_name: Option<String>,
}

#[derive(Args)]
pub struct Details {
    name: String,
    /// The scope whose administrators manage it [default: the widest that you administer]
    #[arg(long)]
    scope: Option<String>,
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    #[arg(long)]
    uid: Option<u32>,
    #[arg(long)]
    gid: Option<u32>,
    #[arg(long, value_name = "GIDS", value_delimiter = ',')]
    supplemental_groups: Vec<u32>,
}

impl From<Details> for Person {
    fn from(details: Details) -> Self {
        Self { details, first_name: None, last_name: None }
    }
}

impl Person {
    fn creation(self, sso: bool) -> ApplySubject {
        let Details { name, scope, description, uid, gid, supplemental_groups } = self.details;
        let [scope, description, first_name, last_name] =
            [scope, description, self.first_name, self.last_name].map(Option::unwrap_or_default);
        let (disabled, create_only) = (None, true);
        ApplySubject {
            name,
            scope,
            sso,
            disabled,
            first_name,
            last_name,
            description,
            uid,
            gid,
            supplemental_groups,
            create_only,
        }
    }

    fn update(self, clear_ids: bool) -> anyhow::Result<UpdateSubject> {
        let Self {
            details: Details { name, scope, description, uid, gid, supplemental_groups },
            first_name,
            last_name,
        } = self;
        let (scope, disabled) = (scope.unwrap_or_default(), None);
        let update = UpdateSubject {
            name: String::new(),
            scope,
            disabled,
            first_name,
            last_name,
            description,
            uid,
            gid,
            supplemental_groups,
            clear_ids,
            ..UpdateSubject::default()
        };
        anyhow::ensure!(
            update != UpdateSubject::default(),
            "there is nothing to change; give a flag such as --uid"
        );
        Ok(UpdateSubject { name, ..update })
    }
}

/// Of creating something and then giving it its secret.
fn merged(results: Vec<ActionResult>) -> ActionResult {
    let notes = results.iter().flat_map(|result| result.notes.clone()).collect();
    ActionResult { notes, ..results.into_iter().next().unwrap_or_default() }
}

impl UserVerb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let (name, creation) = match self {
            Self::Common(verb) => {
                return verb.run::<User>(session, output, Kind::UpdateUser, Kind::DeleteUser).await;
            }
            Self::ChangePassword => return login::change_password(session, output).await,
            Self::Update { person, clear_ids } => {
                return output
                    .result(&session.send([Kind::UpdateUser(person.update(clear_ids)?)]).await?);
            }
            Self::Create { person, sso: true } => {
                return output
                    .result(&session.send([Kind::ApplyUser(person.creation(true))]).await?);
            }
            Self::Create { person, sso: false } => {
                (person.details.name.clone(), Some(Kind::ApplyUser(person.creation(false))))
            }
            Self::ResetPassword { name } => (name, None),
        };
        let password = secrets::new_password()?;
        let reset =
            Kind::ResetPassword(SetSecret { name, hash: secrets::hash_password(&password)? });
        let result = merged(session.send_with_secret(creation.into_iter().chain([reset])).await?);
        output.issued(&result, &[("temporaryPassword", password)])
    }
}

impl ServiceAccountVerb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let (name, creation) = match self {
            Self::Common(verb) => {
                return verb
                    .run::<ServiceAccount>(
                        session,
                        output,
                        Kind::UpdateServiceAccount,
                        Kind::DeleteServiceAccount,
                    )
                    .await;
            }
            Self::Update { details, clear_ids } => {
                return output.result(
                    &session
                        .send([Kind::UpdateServiceAccount(
                            Person::from(details).update(clear_ids)?,
                        )])
                        .await?,
                );
            }
            Self::Create(details) => (
                details.name.clone(),
                Some(Kind::ApplyServiceAccount(Person::from(details).creation(false))),
            ),
            Self::RotateSecret { name } => (name, None),
        };
        let secret = secrets::new_secret(secrets::CLIENT_SECRET)?;
        let rotation = Kind::RotateSecret(SetSecret { name, hash: secrets::hash_secret(&secret) });
        let result =
            merged(session.send_with_secret(creation.into_iter().chain([rotation])).await?);
        output.issued(
            &result,
            &[("clientId", ClientId::ServiceAccount(result.id).text()), ("clientSecret", secret)],
        )
    }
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
                // Endpoints are left to the deletion, since only its notes are shown.
                let stop = UpdateSubject {
                    stop_workloads: true,
                    keep_endpoints: true,
                    ..disabling(name.clone())
                };
                vec![update(stop), delete(Named { name })]
            }
        };
        let results = session.send(actions).await?;
        output.result(&results[results.len().saturating_sub(1)..])
    }
}

#[derive(Serialize)]
struct User(SubjectView);

#[derive(Serialize)]
struct ServiceAccount(SubjectView);

impl Object for User {
    const TYPE: EntityType = EntityType::User;

    fn take(answer: Answer) -> Vec<Self> {
        answer.users.into_iter().map(Self).collect()
    }

    fn describe(&self) -> String {
        describe("User", &self.0)
    }
}

impl Object for ServiceAccount {
    const TYPE: EntityType = EntityType::ServiceAccount;

    fn take(answer: Answer) -> Vec<Self> {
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
        ("Single sign-on", view.sso.then_some("yes").into()),
        ("Status", status(view)),
        ("Managed in", (&view.scope).into()),
        ("UID", view.runs_as_uid.into()),
        ("GID", view.gid.into()),
        ("Supplemental groups", joined(&view.supplemental_groups)),
        ("Groups", joined(&view.groups)),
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
        let (view, kind) = (&self.0, if self.0.sso { "sso" } else { "local" });
        let last = view.last_sign_in_at.map(Cell::Time).into();
        vec![vec![
            (&view.name).into(),
            full_name(view),
            kind.into(),
            status(view),
            last,
            roles_of(&view.rules),
        ]]
    }
}

impl Rows for ServiceAccount {
    const COLUMNS: &[&str] = &["name", "clientId", "status", "lastSignIn", "roles"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let (view, last) = (&self.0, self.0.last_sign_in_at.map(Cell::Time).into());
        vec![vec![
            (&view.name).into(),
            view.client_id.as_ref().into(),
            status(view),
            last,
            roles_of(&view.rules),
        ]]
    }
}
