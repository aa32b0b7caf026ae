//! `allot import runai`, which converts saved responses of Run:ai's API into manifests.
//!
//! The conversion is in `allot-compat-runai`. This module finds the files, provides an in-memory
//! cluster on which the manifests are tried out, and prints the report. It talks to no real
//! cluster.

mod rehearsal;
mod report;

use std::{
    fs::OpenOptions,
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use allot_bus_schemas::Refusal;
use allot_compat_runai::import::{self, Export, Imported, TargetCluster, check_file_count};
use clap::{Args, Subcommand};
use rehearsal::InMemoryCluster;

use crate::{
    output::{self, Output},
    session::Session,
};

#[derive(Subcommand)]
pub enum Source {
    /// Turn JSON saved from Run:ai's API into manifests, and list what is not carried over. It
    /// needs no cluster
    #[command(after_help = "Examples:\n  allot import runai export/ --dry-run\n  \
        allot import runai export/ --to runai.yaml && allot apply -f runai.yaml")]
    Runai(Runai),
}

#[derive(Args)]
pub struct Runai {
    /// Saved responses of Run:ai's API: files, folders of .json files, or - for standard input
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// A new file for the manifests, or - for standard output, with the report on standard error
    #[arg(long, value_name = "FILE", default_value = "runai.yaml")]
    to: PathBuf,
    /// List what would be written and what would be skipped, and write nothing
    #[arg(long)]
    dry_run: bool,
}

impl Source {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let Self::Runai(Runai { paths, to, dry_run }) = self;
        let writes_to_stdout = !dry_run && to == Path::new("-");
        if writes_to_stdout && !output.is_table() {
            let message = "with `--to -` the manifests take standard output; name a file to get \
                the report with -o";
            return Err(Refusal::invalid(message).into());
        }

        let export = read_export(&paths)?;
        let target =
            TargetCluster { specified: session.specified_cluster(), current: current_cluster() };
        let Imported { manifests, mut report } =
            import::convert(export, target, Box::new(InMemoryCluster::new()?))?;

        if report.objects.is_empty() {
            report::summary(&report).lines().for_each(output::note);
            let message = "nothing could be imported; docs/operators/import.md says what to save";
            return Err(Refusal::invalid(message).into());
        }
        if writes_to_stdout {
            report::summary(&report).lines().for_each(output::note);
            return Ok(output::say(manifests.trim_end())?);
        }
        if dry_run {
            return output.one(&report, || report::dry_run_summary(&report));
        }
        write_new_file(&to, &manifests).map_err(|error| {
            let file = to.display();
            Refusal::invalid(format!("cannot write {file}: {error}; name a new file with --to"))
        })?;
        report.file = Some(to.display().to_string());
        output.one(&report, || report::summary(&report))
    }
}

/// Returns the cluster in the user's configuration. Importing also works without a configuration.
fn current_cluster() -> Option<String> {
    let name = Session::config().ok()?.config.cluster;
    if name.is_empty() { None } else { Some(name) }
}

fn read_export(paths: &[PathBuf]) -> Result<Export, Refusal> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() {
            files.extend(json_files_in(path)?);
        } else {
            files.push(path.clone());
        }
        check_file_count(files.len())?;
    }
    let mut export = Export::default();
    for path in files {
        let (source, name) = crate::input::open(&path)?;
        export.add_file(&name, source)?;
    }
    Ok(export)
}

/// Lists the `.json` files at any depth of a folder, in order of name, without the hidden ones.
fn json_files_in(folder: &Path) -> Result<Vec<PathBuf>, Refusal> {
    let mut walk = ignore::WalkBuilder::new(folder);
    walk.standard_filters(false).hidden(true).sort_by_file_name(Ord::cmp);
    let mut files = Vec::new();
    for entry in walk.build() {
        let entry = entry.map_err(|error| Refusal::invalid(format!("{error}; check the path")))?;
        let path = entry.into_path();
        let is_json =
            path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        if is_json && path.is_file() {
            files.push(path);
        }
        check_file_count(files.len())?;
    }
    if files.is_empty() {
        let folder = folder.display();
        let message = format!("{folder} has no .json file; name the folder with the answers");
        return Err(Refusal::invalid(message));
    }
    Ok(files)
}

/// Only the owner may read the file, in case a secret in the export has gone unrecognized.
fn write_new_file(path: &Path, content: &str) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(content.as_bytes())
}
