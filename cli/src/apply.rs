//! `allot apply`: creates or updates the objects that manifests describe.
//!
//! All files are read and checked before anything is sent, so a malformed document changes nothing.
//! The actions are then sent in order, in chunks. Each chunk takes effect completely or not at all,
//! and the first refusal stops the rest. Applying is idempotent, so running the command again
//! finishes the job.

use std::{collections::BTreeSet, path::PathBuf};

use allot_bus_schemas::{
    AccessRuleView, ActionResult, DryRun, ErrorCode, GetIdentity, List, Named, Preview, Refusal,
    action::Kind, limits::KIB, question,
};
use clap::Args;
use prost::Message;

use crate::{
    input,
    manifest_files::{Item, read_file, read_folder, refused_item},
    objects,
    output::Output,
    parsers::non_empty,
    session::Session,
};

// A chunk's events are several times as large as the chunk, and must all fit in one commit.
const MAX_CHUNK_BYTES: usize = 64 * KIB;
const MAX_CHUNK_ACTIONS: usize = 250;

#[derive(Args)]
#[command(after_help = "Examples:\n  allot apply -f teams.yaml\n  \
        allot apply -f access/ --prune-rules department/research")]
pub struct Apply {
    /// A file of manifests, or a folder of .yaml, .yml and .json files. Use `-` for standard input
    #[arg(short, long, value_name = "FILE", required = true)]
    file: Vec<PathBuf>,
    /// Show what would happen, including where workloads would run and what they would evict,
    /// without changing anything
    #[arg(long)]
    dry_run: bool,
    /// After applying, delete the access rules in and beneath this scope that the manifests do not
    /// declare
    #[arg(long, value_name = "SCOPE", value_parser = non_empty())]
    prune_rules: Option<String>,
}

impl Apply {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let items = self.read_items()?;
        if self.dry_run {
            return output.previews(&self.preview_with_pruning(session, items).await?);
        }
        let mut results = Vec::new();
        let Err(mut refusal) = self.send_and_prune(session, &items, &mut results).await else {
            return output.results(&results);
        };
        if output.is_table() {
            output.results(&results)?;
        }
        refusal.message += &describe_progress(results.len(), items.len(), refusal.code());
        Err(refusal.into())
    }

    fn read_items(&self) -> Result<Vec<Item>, Refusal> {
        let mut items = Vec::new();
        for path in &self.file {
            items.extend(if path.is_dir() { read_folder(path)? } else { read_file(path)? });
        }
        if items.is_empty() {
            let names: Vec<_> = self.file.iter().map(|path| input::display_name(path)).collect();
            return Err(Refusal::invalid(format!(
                "{} holds no objects; give documents that each have a `kind`",
                names.join(", ")
            )));
        }
        if let Some(item) = items.iter().find(|item| item.name_prefix().is_some()) {
            let message = "applying it again would make another; give it a name, or use `allot \
                workload submit -f`";
            return Err(item.locate(Refusal::invalid(message).within("metadata.generateName")));
        }
        Ok(items)
    }

    /// A first dry run finds the ids of the declared rules. If other rules would be pruned, a
    /// second dry run includes their deletion.
    async fn preview_with_pruning(
        &self,
        session: &Session,
        mut items: Vec<Item>,
    ) -> Result<Vec<Preview>, Refusal> {
        let previews = preview(session, &items).await?;
        let declared = previews.iter().filter_map(|preview| preview.result.as_ref());
        let deletions = self.deletions_of_undeclared_rules(session, declared).await?;
        if deletions.is_empty() {
            return Ok(previews);
        }
        items.extend(deletions);
        preview(session, &items).await
    }

    /// Adds to `results` as it goes, so that they are available after a failure too.
    async fn send_and_prune(
        &self,
        session: &Session,
        items: &[Item],
        results: &mut Vec<ActionResult>,
    ) -> Result<(), Refusal> {
        send(session, items, results).await?;
        let deletions = self.deletions_of_undeclared_rules(session, results.iter()).await?;
        send(session, &deletions, results).await
    }

    async fn deletions_of_undeclared_rules(
        &self,
        session: &Session,
        declared: impl Iterator<Item = &ActionResult>,
    ) -> Result<Vec<Item>, Refusal> {
        let Some(scope) = self.prune_rules.clone() else { return Ok(Vec::new()) };
        let declared_ids: BTreeSet<_> = declared.map(|result| result.id).collect();
        let mut rules: Vec<AccessRuleView> =
            objects::list(session, List { scope, ..List::default() }).await?;
        rules.retain(|rule| !declared_ids.contains(&rule.id));
        // The caller's rules are deleted last, because they are what permits deleting the others.
        let answer = session.ask(question::Kind::Identity(GetIdentity {})).await?;
        let callers_rules = answer.identity.unwrap_or_default().rules;
        rules.sort_by_key(|rule| callers_rules.contains(rule));
        let deletions =
            rules.iter().map(|rule| Kind::DeleteAccessRule(Named { name: rule.id.to_string() }));
        Ok(deletions.map(Item::generated).collect())
    }
}

/// Returns a sentence to append to a refusal, which says how much was applied before it.
fn describe_progress(applied: usize, total: usize, code: ErrorCode) -> String {
    if applied == 0 && code == ErrorCode::Unavailable {
        // The first chunk may or may not have been applied, and the refusal already says so.
        String::new()
    } else if applied == 0 {
        ". Nothing was applied".to_owned()
    } else if applied >= total {
        ". The objects were applied, but the rules were not all pruned".to_owned()
    } else {
        format!(
            ". The first {applied} of {total} objects were applied; applying again finishes the job"
        )
    }
}

async fn preview(session: &Session, items: &[Item]) -> Result<Vec<Preview>, Refusal> {
    let default_cluster = session.client().await?.cluster();
    let mut dry_run = DryRun::default();
    for item in items {
        let cluster = if item.cluster.is_empty() { default_cluster } else { &item.cluster };
        dry_run.actions.push(item.action.clone());
        dry_run.clusters.push(cluster.to_owned());
    }
    let answer = session.ask(question::Kind::DryRun(dry_run)).await;
    Ok(answer.map_err(|refusal| explain(items, refusal))?.previews)
}

async fn send(
    session: &Session,
    items: &[Item],
    results: &mut Vec<ActionResult>,
) -> Result<(), Refusal> {
    // A command is for one cluster.
    for mut remaining in items.chunk_by(|left, right| left.cluster == right.cluster) {
        while !remaining.is_empty() {
            let (chunk, rest) = remaining.split_at(chunk_length(remaining));
            let actions = chunk.iter().map(|item| item.action.clone());
            let sent = session.send_to(&chunk[0].cluster, actions).await;
            results.extend(sent.map_err(|refusal| explain(chunk, refusal))?);
            remaining = rest;
        }
    }
    Ok(())
}

/// Returns how many of the first items fit in one chunk. An oversized item gets a chunk to itself.
fn chunk_length(items: &[Item]) -> usize {
    let mut bytes = 0;
    let fitting = items.iter().take(MAX_CHUNK_ACTIONS).take_while(|item| {
        bytes += item.action.encoded_len();
        bytes <= MAX_CHUNK_BYTES
    });
    fitting.count().max(1)
}

/// Says which item a refusal is about: a line of a file, or a rule that was to be pruned.
fn explain(sent: &[Item], mut refusal: Refusal) -> Refusal {
    let Some(item) = refused_item(sent, &refusal) else { return refusal };
    if let Some(Kind::DeleteAccessRule(rule)) = &item.action.kind {
        refusal.message = format!(
            "rule {} is not declared, and cannot be pruned: {}",
            rule.name, refusal.message
        );
    }
    item.locate(refusal)
}
