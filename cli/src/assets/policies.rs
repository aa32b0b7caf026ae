//! `allot policy`.

use std::path::PathBuf;

use allot_bus_schemas::{
    Action, Answer, ApplyPolicy, AssetName, DryRun, EntityType, List, PolicyView, Refusal,
    SettingView, Word, WorkloadKind, action::Kind, question,
};
use allot_domain::check_form;
use allot_manifests::PolicyFile;
use clap::{Args, Subcommand};

use super::SCOPE_HELP;
use crate::{
    apply,
    arguments::word,
    objects::{self, At, Object},
    output::{self, Cell, Output, Rows},
    session::Session,
};

const KIND_HELP: &str = "training, distributed, workspace or inference";

#[derive(Subcommand)]
#[command(
    after_help = "Example:\n  allot policy describe --scope project/vision --kind training --effective"
)]
pub enum Verb {
    /// Set a scope's policy for a kind of workload, in place of the one that it had
    #[command(
        after_help = "Example:\n  allot policy set --scope department/research --kind training,distributed -f policy.yaml"
    )]
    Set {
        #[arg(long, help = SCOPE_HELP)]
        scope: String,
        #[arg(long, required = true, value_delimiter = ',', value_parser = word::<WorkloadKind>, help = KIND_HELP)]
        kind: Vec<WorkloadKind>,
        /// With `defaults`, `rules` and `imposedAssets`, as Run:ai has them; - for standard input
        #[arg(short, long, value_name = "FILE")]
        file: PathBuf,
        /// Check it, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// List all that you may see
    #[command(
        alias = "ls",
        after_help = "Example:\n  allot policy list --scope department/research"
    )]
    List {
        /// Only this scope's own
        #[arg(long)]
        scope: Option<String>,
        #[command(flatten)]
        at: At,
    },
    /// Show one's defaults and rules
    #[command(
        after_help = "Example:\n  allot policy describe --scope project/vision --kind training --effective"
    )]
    Describe {
        #[command(flatten)]
        which: Which,
        /// Show what holds in the scope, with those from above and the system's, and where each comes from
        #[arg(long)]
        effective: bool,
        #[command(flatten)]
        at: At,
    },
    /// Delete one. Workloads that have been submitted keep what it gave them
    #[command(
        after_help = "Example:\n  allot policy delete --scope department/research --kind training"
    )]
    Delete(Which),
}

#[derive(Args)]
pub struct Which {
    #[arg(long, help = SCOPE_HELP, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    scope: String,
    #[arg(long, value_parser = word::<WorkloadKind>, help = KIND_HELP)]
    kind: WorkloadKind,
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Set { scope, kind, file, dry_run } => {
                let (source, name) = apply::open(&file)?;
                let file = PolicyFile::read(source).map_err(|problem| problem.in_file(&name))?;
                let located = |refusal: Refusal| match file.locate(refusal) {
                    problem if problem.line.is_some() => problem.in_file(&name),
                    problem => problem.refusal,
                };
                let policy = |kind: WorkloadKind| ApplyPolicy {
                    scope: scope.clone(),
                    workload_kind: kind.into(),
                    ..file.policy.clone()
                };
                let actions: Vec<Action> =
                    kind.into_iter().map(|kind| Kind::ApplyPolicy(policy(kind)).into()).collect();
                actions.iter().try_for_each(check_form).map_err(located)?;
                if dry_run {
                    let answer = session
                        .ask(question::Kind::DryRun(DryRun { actions, clusters: Vec::new() }))
                        .await;
                    return output.previews(&answer.map_err(located)?.previews);
                }
                output.results(&session.send(actions).await.map_err(located)?)
            }
            Self::List { scope, at: At { at } } => output.list(
                &objects::list::<PolicyView>(
                    session,
                    List { scope: scope.unwrap_or_default(), at, ..List::default() },
                )
                .await?,
            ),
            Self::Describe { which: Which { scope, kind }, effective, at: At { at } } => {
                let named = List {
                    name: kind.word().to_lowercase(),
                    scope,
                    effective,
                    at,
                    ..List::default()
                };
                let policy: PolicyView = objects::describe(session, named).await?;
                output.one(&policy, || policy.describe())
            }
            Self::Delete(Which { scope, kind }) => {
                let named = AssetName {
                    r#type: EntityType::Policy.into(),
                    name: kind.word().to_lowercase(),
                    scope,
                };
                output.result(&session.send([Kind::DeleteAsset(named)]).await?)
            }
        }
    }
}

impl Object for PolicyView {
    const TYPE: EntityType = EntityType::Policy;

    fn take(answer: Answer) -> Vec<Self> {
        answer.policies
    }

    fn describe(&self) -> String {
        let mut settings = self.settings.clone();
        settings.sort_by(|a, b| (a.section, &a.field).cmp(&(b.section, &b.field)));
        let facts = output::facts([
            ("Scope", (&self.scope).into()),
            ("Kind", self.workload_kind().word().into()),
        ]);
        format!("{facts}\n\n{}", output::table(&settings))
    }
}

impl Rows for PolicyView {
    const COLUMNS: &[&str] =
        &["scope", "kind", "defaults", "rules", "imposedAssets", "createdBy", "changed"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let defaults = self.settings.iter().filter(|own| own.rule == "default").count();
        vec![vec![
            (&self.scope).into(),
            self.workload_kind().word().into(),
            (defaults as u64).into(),
            ((self.settings.len() - defaults).saturating_sub(self.imposed_assets.len()) as u64)
                .into(),
            self.imposed_assets.join(", ").into(),
            self.created_by.as_ref().into(),
            self.updated_at.map_or(Cell::Empty, Cell::Time),
        ]]
    }
}

impl Rows for SettingView {
    const COLUMNS: &[&str] = &["field", "rule", "value", "source"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let section = self.section().word();
        let field = if section.is_empty() {
            self.field.clone()
        } else {
            format!("{section}.{}", self.field)
        };
        let value = serde_json::from_str::<serde_json::Value>(&self.value)
            .map_or("(sealed)".into(), |own| output::in_brief(&own));
        vec![vec![field.into(), (&self.rule).into(), value.into(), (&self.source).into()]]
    }
}
