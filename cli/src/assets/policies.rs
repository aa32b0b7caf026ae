//! `allot policy`: the defaults and rules that a scope sets for one kind of workload.

use std::path::{Path, PathBuf};

use allot_bus_schemas::{
    Action, Answer, ApplyPolicy, AssetName, DryRun, EntityType, List, PolicyView, Refusal,
    SettingView, Word, WorkloadKind, action::Kind, question,
};
use allot_domain::check_form;
use allot_manifests::PolicyFile;
use clap::{Args, Subcommand};

use super::common::SCOPE_HELP;
use crate::{
    input,
    objects::{self, At, Object},
    output::{self, Cell, Output, Rows},
    parsers::{non_empty, word},
    session::Session,
};

const KIND_HELP: &str = "The kind of workload: training, distributed, workspace or inference";

#[derive(Subcommand)]
#[command(after_help = "Example:\n  \
        allot policy describe --scope project/vision --kind training --effective")]
pub enum Verb {
    /// Set a scope's policy for one or more kinds of workload, replacing any that it had
    #[command(after_help = "Example:\n  \
            allot policy set --scope department/research --kind training,distributed -f \
        policy.yaml")]
    Set {
        #[arg(long, help = SCOPE_HELP)]
        scope: String,
        #[arg(
            long,
            required = true,
            value_delimiter = ',',
            value_parser = word::<WorkloadKind>,
            help = KIND_HELP
        )]
        kind: Vec<WorkloadKind>,
        /// A YAML or JSON file with `defaults`, `rules` and `imposedAssets` in Run:ai's format. Use
        /// `-` for standard input
        #[arg(short, long, value_name = "FILE")]
        file: PathBuf,
        /// Check the policy without changing anything
        #[arg(long)]
        dry_run: bool,
    },
    /// List the policies that you are allowed to see
    #[command(
        alias = "ls",
        after_help = "Example:\n  allot policy list --scope department/research"
    )]
    List {
        /// List only the policies that are set on this scope itself
        #[arg(long)]
        scope: Option<String>,
        #[command(flatten)]
        at: At,
    },
    /// Show a policy's defaults and rules
    #[command(after_help = "Example:\n  \
            allot policy describe --scope project/vision --kind training --effective")]
    Describe {
        #[command(flatten)]
        policy: PolicySelector,
        /// Show everything that applies in the scope, including what it inherits from the scopes
        /// above and from the system, with the source of each setting
        #[arg(long)]
        effective: bool,
        #[command(flatten)]
        at: At,
    },
    /// Delete a policy. Workloads that were already submitted keep the values that it gave them
    #[command(
        after_help = "Example:\n  allot policy delete --scope department/research --kind training"
    )]
    Delete(PolicySelector),
}

#[derive(Args)]
pub struct PolicySelector {
    #[arg(long, help = SCOPE_HELP, value_parser = non_empty())]
    scope: String,
    #[arg(long, value_parser = word::<WorkloadKind>, help = KIND_HELP)]
    kind: WorkloadKind,
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Set { scope, kind, file, dry_run } => {
                set(&scope, &kind, &file, dry_run, session, output).await
            }
            Self::List { scope, at: At { at } } => {
                let filter = List { scope: scope.unwrap_or_default(), at, ..List::default() };
                output.list::<PolicyView>(&objects::list(session, filter).await?)
            }
            Self::Describe { policy: PolicySelector { scope, kind }, effective, at: At { at } } => {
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
            Self::Delete(PolicySelector { scope, kind }) => {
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

async fn set(
    scope: &str,
    kinds: &[WorkloadKind],
    path: &Path,
    dry_run: bool,
    session: &Session,
    output: Output,
) -> anyhow::Result<()> {
    let (source, file_name) = input::open(path)?;
    let file = PolicyFile::read(source).map_err(|problem| problem.in_file(&file_name))?;
    // A refusal may be about a flag instead of the file, and then it has no line to point to.
    let add_line = |refusal: Refusal| {
        let problem = file.locate(refusal);
        if problem.line.is_some() { problem.in_file(&file_name) } else { problem.refusal }
    };
    let mut actions: Vec<Action> = Vec::new();
    for &kind in kinds {
        let policy = ApplyPolicy {
            scope: scope.to_owned(),
            workload_kind: kind.into(),
            ..file.policy.clone()
        };
        let action = Kind::ApplyPolicy(policy).into();
        check_form(&action).map_err(add_line)?;
        actions.push(action);
    }
    if dry_run {
        let question = question::Kind::DryRun(DryRun { actions, clusters: Vec::new() });
        return output.previews(&session.ask(question).await.map_err(add_line)?.previews);
    }
    output.results(&session.send(actions).await.map_err(add_line)?)
}

impl Object for PolicyView {
    const TYPE: EntityType = EntityType::Policy;

    fn from_answer(answer: Answer) -> Vec<Self> {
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
        let defaults = self.settings.iter().filter(|setting| setting.rule == "default").count();
        let rules = (self.settings.len() - defaults).saturating_sub(self.imposed_assets.len());
        vec![vec![
            (&self.scope).into(),
            self.workload_kind().word().into(),
            (defaults as u64).into(),
            (rules as u64).into(),
            Cell::joined(&self.imposed_assets),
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
        // The cluster sends an empty string for a secret value, which it stores sealed (encrypted).
        let value = match serde_json::from_str::<serde_json::Value>(&self.value) {
            Ok(value) => output::in_brief(&value),
            Err(_) => "(sealed)".into(),
        };
        vec![vec![field.into(), (&self.rule).into(), value.into(), (&self.source).into()]]
    }
}
