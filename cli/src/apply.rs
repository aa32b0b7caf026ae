//! `allot apply`: check all the files, then send them in order, in chunks that each take effect whole or not at all.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    rc::Rc,
};

use allot_bus_schemas::{
    AccessRuleView, Action, ActionResult, DryRun, ErrorCode, GetIdentity, List, Named, Refusal,
    action::Kind, limits::KIB, question,
};
use allot_domain::check_form;
use allot_manifests::Manifest;
use clap::Args;
use prost::Message;

use crate::{
    objects,
    output::{self, Output},
    session::Session,
};

/// A chunk's events are several times its size, and must fit in one commit.
const CHUNK_BYTES: usize = 64 * KIB;
const CHUNK_ACTIONS: usize = 250;

const MAX_FILES: usize = 10_000;

#[derive(Args)]
#[command(
    after_help = "Examples:\n  allot apply -f teams.yaml\n  allot apply -f access/ --prune-rules department/research"
)]
pub struct Apply {
    /// The manifests: a file, a folder of .yaml, .yml and .json files, or - for standard input
    #[arg(short, long, value_name = "FILE", required = true)]
    file: Vec<PathBuf>,
    /// Say what would happen, where workloads would run and whom they would evict, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Then delete the access rules in and beneath this scope that the manifests do not declare
    #[arg(long, value_name = "SCOPE", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    prune_rules: Option<String>,
}

/// The file or standard input, and what to call it in errors.
pub fn open(path: &Path) -> Result<(Box<dyn Read>, String), Refusal> {
    if path == Path::new("-") {
        return Ok((Box::new(io::stdin()), "standard input".into()));
    }
    Ok((
        Box::new(File::open(path).map_err(|error| unreadable(path, &error))?),
        path.display().to_string(),
    ))
}

fn unreadable(path: &Path, error: &io::Error) -> Refusal {
    Refusal::invalid(format!("cannot open {}: {error}; check the path", path.display()))
}

/// An action, and the document that it came from if it came from one.
pub struct Item {
    pub action: Action,
    pub cluster: String,
    source: Option<(Manifest, Rc<str>)>,
}

impl Item {
    pub fn name_prefix(&self) -> Option<&str> {
        self.source.as_ref()?.0.name_prefix.as_deref()
    }
}

impl Apply {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let mut all = Vec::new();
        for path in &self.file {
            all.extend(if path.is_dir() { read_folder(path)? } else { read_file(path)? });
        }
        if all.is_empty() {
            let name = self.file.iter().map(|path| {
                if path == "-" { "standard input".into() } else { path.to_string_lossy() }
            });
            let name = name.collect::<Vec<_>>().join(", ");
            return Err(Refusal::invalid(format!(
                "{name} holds no objects; give documents that each have a `kind`"
            ))
            .into());
        }
        if let Some((manifest, file)) =
            all.iter().find_map(|item| item.name_prefix().and(item.source.as_ref()))
        {
            let problem = "applying it again would make another; give it a name, or use `allot workload submit -f`";
            return Err(manifest
                .locate(Refusal::invalid(problem).within("metadata.generateName"))
                .in_file(file)
                .into());
        }
        if self.dry_run {
            let mut previews = preview(session, &all).await?;
            let pruned = self
                .undeclared(session, previews.iter().filter_map(|preview| preview.result.as_ref()))
                .await?;
            if !pruned.is_empty() {
                all.extend(pruned);
                previews = preview(session, &all).await?;
            }
            return output.previews(&previews);
        }

        let mut results = Vec::new();
        let mut outcome = send(session, &all, &mut results).await;
        if outcome.is_ok() {
            let pruning = async {
                send(session, &self.undeclared(session, results.iter()).await?, &mut results).await
            };
            outcome = pruning.await;
        }
        let Err(mut refusal) = outcome else { return output.results(&results) };
        if output.is_table() {
            output.results(&results)?;
        }
        refusal.message += &match (results.len(), all.len()) {
            (0, _) if refusal.code() != ErrorCode::Unavailable => {
                ". Nothing was applied".to_owned()
            }
            (0, _) => String::new(),
            (done, all) if done >= all => {
                ". The objects were applied, but the rules were not all pruned".to_owned()
            }
            (done, all) => format!(
                ". The first {done} of {all} objects were applied; applying again finishes the job"
            ),
        };
        Err(refusal.into())
    }

    async fn undeclared(
        &self,
        session: &Session,
        declared: impl Iterator<Item = &ActionResult>,
    ) -> Result<Vec<Item>, Refusal> {
        let Some(scope) = self.prune_rules.clone() else { return Ok(Vec::new()) };
        let declared: BTreeSet<_> = declared.map(|result| result.id).collect();
        let mut rules: Vec<AccessRuleView> =
            objects::list(session, List { scope, ..List::default() }).await?;
        // The sender's own go last, since deleting the others takes them.
        let own = session
            .ask(question::Kind::Identity(GetIdentity {}))
            .await?
            .identity
            .unwrap_or_default()
            .rules;
        rules.sort_by_key(|rule| own.contains(rule));
        let deletion = |rule: &AccessRuleView| Item {
            action: Kind::DeleteAccessRule(Named { name: rule.id.to_string() }).into(),
            cluster: String::new(),
            source: None,
        };
        Ok(rules.iter().filter(|rule| !declared.contains(&rule.id)).map(deletion).collect())
    }
}

/// It prints its warnings.
pub fn read_file(path: &Path) -> Result<Vec<Item>, Refusal> {
    let (source, name) = open(path)?;
    let (manifests, name) = (
        allot_manifests::read(source).map_err(|problem| problem.in_file(&name))?,
        Rc::<str>::from(name),
    );
    let item = |mut manifest: Manifest| {
        check_form(&manifest.action).map_err(|refusal| manifest.locate(refusal).in_file(&name))?;
        manifest
            .warnings
            .iter()
            .for_each(|warning| output::note(&format!("warning: {name}: {warning}")));
        Ok(Item {
            action: std::mem::take(&mut manifest.action),
            cluster: manifest.cluster.clone(),
            source: Some((manifest, name.clone())),
        })
    };
    manifests.into_iter().map(item).collect()
}

/// Files have no order among themselves, so each object is put after all that it could refer to.
fn read_folder(folder: &Path) -> Result<Vec<Item>, Refusal> {
    let (mut folders, mut files) = (vec![folder.to_owned()], BTreeSet::new());
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(&folder).map_err(|error| unreadable(&folder, &error))? {
            let entry = entry.map_err(|error| unreadable(&folder, &error))?;
            let (path, hidden) =
                (entry.path(), entry.file_name().as_encoded_bytes().starts_with(b"."));
            let is_manifest = path.extension().is_some_and(|own| {
                ["yaml", "yml", "json"].iter().any(|known| own.eq_ignore_ascii_case(known))
            });
            if !hidden && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(path);
            } else if !hidden && is_manifest && files.insert(path) && files.len() > MAX_FILES {
                return Err(Refusal::too_large(format!(
                    "the folder has over {MAX_FILES} manifest files; apply part of it"
                )));
            }
        }
    }
    let mut all = Vec::new();
    for path in files {
        all.extend(read_file(&path)?);
    }
    all.sort_by_key(|item| match &item.action.kind {
        Some(
            Kind::ApplyCluster(_)
            | Kind::ApplySettings(_)
            | Kind::ApplyIdentityProvider(_)
            | Kind::ApplyRole(_),
        ) => 0,
        Some(Kind::ApplyTopology(_)) => 1,
        Some(Kind::ApplyNodePool(_)) => 2,
        Some(Kind::ApplyDepartment(_)) => 3,
        Some(Kind::ApplyProject(_)) => 4,
        Some(Kind::ApplyUser(_) | Kind::ApplyServiceAccount(_)) => 5,
        Some(Kind::ApplyAsset(_)) => 6,
        Some(Kind::ApplyPolicy(_)) => 7,
        _ => 8,
    });
    Ok(all)
}

async fn preview(
    session: &Session,
    all: &[Item],
) -> Result<Vec<allot_bus_schemas::Preview>, Refusal> {
    let own = session.client().await?.cluster();
    let clusters =
        all.iter().map(|item| if item.cluster.is_empty() { own } else { &item.cluster }.to_owned());
    let dry_run = DryRun {
        actions: all.iter().map(|item| item.action.clone()).collect(),
        clusters: clusters.collect(),
    };
    Ok(session
        .ask(question::Kind::DryRun(dry_run))
        .await
        .map_err(|refusal| locate(all, refusal))?
        .previews)
}

async fn send(
    session: &Session,
    all: &[Item],
    results: &mut Vec<ActionResult>,
) -> Result<(), Refusal> {
    for chunk in all.chunk_by(|a, b| a.cluster == b.cluster).flat_map(chunks) {
        let done =
            session.send_to(&chunk[0].cluster, chunk.iter().map(|item| item.action.clone())).await;
        results.extend(done.map_err(|refusal| locate(chunk, refusal))?);
    }
    Ok(())
}

pub fn locate(sent: &[Item], refusal: Refusal) -> Refusal {
    match refusal.action.and_then(|index| sent.get(index as usize)?.source.as_ref()) {
        Some((manifest, file)) => manifest.locate(refusal).in_file(file),
        None => {
            match refusal.action.and_then(|index| sent.get(index as usize)?.action.kind.as_ref()) {
                Some(Kind::DeleteAccessRule(rule)) => {
                    let message = format!(
                        "rule {} is not declared, and cannot be pruned: {}",
                        rule.name, refusal.message
                    );
                    Refusal { message, ..refusal }
                }
                _ => refusal,
            }
        }
    }
}

fn chunks(mut rest: &[Item]) -> impl Iterator<Item = &[Item]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fitting = rest.iter().take(CHUNK_ACTIONS).take_while(|item| {
            bytes += item.action.encoded_len();
            bytes <= CHUNK_BYTES
        });
        let count = fitting.count().max(1);
        rest.split_off(..count)
    })
}
