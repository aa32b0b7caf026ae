//! `allot import runai`: saved answers of Run:ai's API in, manifests and a report out. It asks no cluster.
//!
//! Each object is a [`draft`] that its module turns into a document. The [`rehearsal`] applies that by the real rules,
//! so what is written is known to apply. Whatever is left in the draft goes into the [`report`].

mod access;
mod assets;
mod draft;
mod export;
mod importer;
mod organization;
mod policies;
mod rehearsal;
mod report;
mod secrets;
mod specs;
mod templates;

use std::{
    fs::OpenOptions,
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use allot_bus_schemas::{DEFAULT, Refusal};
use clap::{Args, Subcommand};
use export::{Export, Sort};
use importer::Importer;

use crate::{
    output::{self, Output},
    session::Session,
};

#[derive(Subcommand)]
pub enum Source {
    /// Turn JSON saved from Run:ai's API into manifests, and list what is not carried over. It needs no cluster
    #[command(after_help = "Examples:\n  allot import runai export/ --dry-run\n  \
                            allot import runai export/ --to runai.yaml && allot apply -f runai.yaml")]
    Runai(Runai),
}

#[derive(Args)]
pub struct Runai {
    /// The saved answers: files, folders of .json files, or - for standard input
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
        let is_piped = !dry_run && to == Path::new("-");
        if is_piped && !output.is_table() {
            let problem = "with `--to -` the manifests take standard output; name a file to get the report with -o";
            return Err(Refusal::invalid(problem).into());
        }
        let (manifests, mut report) = convert(Export::read(&paths)?, session)?.finish();
        if report.objects.is_empty() {
            report.in_words(false).lines().for_each(output::note);
            return Err(Refusal::invalid(
                "nothing could be imported; docs/operators/import.md says what to save",
            )
            .into());
        }
        if is_piped {
            report.in_words(false).lines().for_each(output::note);
            return Ok(output::say(manifests.trim_end())?);
        }
        if !dry_run {
            let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&to);
            file.and_then(|mut file| file.write_all(manifests.as_bytes())).map_err(|error| {
                Refusal::invalid(format!(
                    "cannot write {}: {error}; name a new file with --to",
                    to.display()
                ))
            })?;
            report.file = Some(to.display().to_string());
        }
        output.one(&report, || report.in_words(dry_run))
    }
}

/// Each sort comes after those that it can refer to.
fn convert(mut export: Export, session: &Session) -> Result<Importer, Refusal> {
    let mut importer = Importer::new(std::mem::take(&mut export.notes))?;
    let clusters = export.clusters();
    match (&clusters[..], session.specified_cluster()) {
        ([_, _, ..], Some(_)) => {
            let problem =
                "the export has several clusters, which keep their names; leave out --cluster";
            return Err(Refusal::invalid(problem));
        }
        ([only], stated) => {
            let usual =
                || Some(Session::config().ok()?.config.cluster).filter(|name| !name.is_empty());
            importer
                .equate_cluster(only, &stated.or_else(usual).unwrap_or_else(|| DEFAULT.into()))?;
        }
        _ => importer.each(clusters, organization::cluster),
    }
    importer.each(export.take(Sort::Topology), organization::topology);
    importer.each(export.take(Sort::NodePool), organization::pool);
    importer.each(export.take(Sort::Department), organization::queue);
    importer.each(export.take(Sort::Project), organization::queue);
    importer.each(export.take(Sort::Role), access::role);
    importer.each(export.take(Sort::User), access::user);
    importer.each(export.take(Sort::ServiceAccount), access::service_account);
    importer.each(export.take(Sort::AccessRule), access::rule);
    importer.each(export.take(Sort::Credential), assets::credential);
    importer.each(export.take(Sort::ComputeResource), assets::compute);
    importer.each(export.take(Sort::Environment), assets::environment);
    importer.each(export.take(Sort::DataSource), assets::data_source);
    importer.each(export.take(Sort::Template), templates::template);
    importer.each(export.take(Sort::Policy), policies::policy);
    Ok(importer)
}
