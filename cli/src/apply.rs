//! `allot apply`: check a whole file, then send it in order, in chunks that each take effect whole or not at all.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use allot_bus_schemas::{DryRun, ErrorCode, Refusal, limits::KIB, question};
use allot_client::manifests::{self, Manifest};
use allot_domain::check_form;
use clap::Args;
use prost::Message;

use crate::{output::Output, session::Session};

/// A chunk's events are several times its size, and must fit in one commit.
const CHUNK_BYTES: usize = 64 * KIB;
const CHUNK_ACTIONS: usize = 250;

#[derive(Args)]
#[command(after_help = "Example:\n  allot apply -f teams.yaml")]
pub struct Apply {
    /// The manifests, or - for standard input
    #[arg(short, long, value_name = "FILE")]
    file: PathBuf,
    /// Say what would happen, where workloads would run and whom they would evict, and change nothing
    #[arg(long)]
    dry_run: bool,
}

/// The file or standard input, and what to call it in errors.
pub fn open(path: &Path) -> Result<(Box<dyn Read>, String), Refusal> {
    if path == Path::new("-") {
        return Ok((Box::new(io::stdin()), "standard input".into()));
    }
    let name = path.display().to_string();
    let file =
        File::open(path).map_err(|error| Refusal::invalid(format!("cannot open {name}: {error}; check the path")))?;
    Ok((Box::new(file), name))
}

impl Apply {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let (source, name) = open(&self.file)?;
        let all = manifests::read(source).map_err(|problem| problem.in_file(&name))?;
        if all.is_empty() {
            return Err(
                Refusal::invalid(format!("{name} holds no objects; give documents that each have a `kind`")).into()
            );
        }
        for manifest in &all {
            check_form(&manifest.action).map_err(|refusal| manifest.locate(refusal).in_file(&name))?;
        }
        if self.dry_run {
            let actions = all.iter().map(|manifest| manifest.action.clone()).collect();
            let answer = session.ask(question::Kind::DryRun(DryRun { actions })).await;
            return output.previews(&answer.map_err(|refusal| locate(&all, refusal, &name))?.previews);
        }

        let mut results = Vec::new();
        for chunk in chunks(&all) {
            match session.send(chunk.iter().map(|manifest| manifest.action.clone())).await {
                Ok(done) => results.extend(done),
                Err(refusal) => {
                    if output.is_table() {
                        output.results(&results)?;
                    }
                    let certain = refusal.code() != ErrorCode::Unavailable;
                    let mut refusal = locate(chunk, refusal, &name);
                    refusal.message += &match (results.len(), all.len()) {
                        (0, _) if certain => ". Nothing was applied".to_owned(),
                        (0, _) => String::new(),
                        (done, all) => {
                            format!(". The first {done} of {all} objects were applied; applying again finishes the job")
                        }
                    };
                    return Err(refusal.into());
                }
            }
        }
        output.results(&results)
    }
}

fn locate(sent: &[Manifest], refusal: Refusal, file: &str) -> Refusal {
    match refusal.action.and_then(|index| sent.get(index as usize)) {
        Some(manifest) => manifest.locate(refusal).in_file(file),
        None => refusal,
    }
}

fn chunks(mut rest: &[Manifest]) -> impl Iterator<Item = &[Manifest]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fitting = rest.iter().take(CHUNK_ACTIONS).take_while(|manifest| {
            bytes += manifest.action.encoded_len();
            bytes <= CHUNK_BYTES
        });
        let count = fitting.count().max(1);
        rest.split_off(..count)
    })
}
