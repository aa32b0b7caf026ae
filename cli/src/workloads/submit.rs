//! The `submit` subcommand of each kind of workload, which builds a submission from flags.

use std::{path::PathBuf, process::ExitCode};

use allot_bus_schemas::{Framework, SubmitWorkload, Word};
use clap::Args;

use super::{
    flags::{AllFlags, KindFlags, SpecFlags},
    sending::Sending,
    upload::Archive,
};
use crate::{output::Output, parsers::non_empty, session::Session};

#[derive(Args)]
pub struct Submit<K: KindFlags> {
    /// The workload's name [default: generated from --name-prefix]
    #[arg(value_parser = non_empty(), conflicts_with = "name_prefix")]
    name: Option<String>,
    /// Generate the name from this prefix, a hyphen and 8 random characters [default: the kind of
    /// workload]
    #[arg(long, value_name = "PREFIX")]
    name_prefix: Option<String>,
    /// The project to submit to. `allot project set` changes the default
    #[arg(short, long, default_value_t = Session::default_project())]
    project: String,
    /// Upload this folder, and start the workload in a copy of it. Files that git ignores or that
    /// .allotignore names are left out. The limit is 64 MiB after compression
    #[arg(long, value_name = "DIR")]
    upload: Option<PathBuf>,
    #[command(flatten)]
    sending: Sending,
    /// Start from this template. The built-in ones are jupyter, vscode, tensorboard, vllm and nim.
    /// Other assets override the template, and flags override everything
    #[arg(long, value_name = "NAME", help_heading = "Assets")]
    template: Option<String>,
    /// Take the image, command and variables from this environment
    #[arg(long, value_name = "NAME", help_heading = "Assets")]
    environment: Option<String>,
    /// Take the GPUs, cores and memory from this compute resource
    #[arg(long, value_name = "NAME", help_heading = "Assets")]
    compute: Option<String>,
    /// Mount this data source, given as NAME or as type=TYPE,name=NAME
    #[arg(long, alias = "data-source", value_name = "NAME", help_heading = "Assets")]
    datasource: Vec<String>,
    #[command(flatten)]
    kind_flags: K,
    #[command(flatten)]
    spec_flags: AllFlags,
}

impl<K: KindFlags> Submit<K> {
    pub async fn run(
        mut self,
        session: &Session,
        output: Output,
        framework: Framework,
    ) -> anyhow::Result<ExitCode> {
        let mut spec = self.spec_flags.into_spec()?;
        spec.set_distributed_framework(framework);
        let archive = self.upload.as_deref().map(Archive::pack).transpose()?;
        spec.upload = archive.as_ref().map(Archive::reference);
        // The generated name comes from the command's id, so a repeated command has the same name.
        let name = self.name.unwrap_or_else(|| {
            let prefix = self.name_prefix.unwrap_or_else(|| K::KIND.word().to_lowercase());
            allot_manifests::prefixed_name(&prefix, session.first_command_id())
        });
        let mut submit = SubmitWorkload {
            kind: K::KIND.into(),
            name,
            project: self.project,
            spec: Some(Box::new(spec)),
            template: self.template.unwrap_or_default(),
            environment: self.environment.unwrap_or_default(),
            compute_resource: self.compute.unwrap_or_default(),
            data_sources: self.datasource.iter().map(|value| data_source_name(value)).collect(),
            ..SubmitWorkload::default()
        };
        self.kind_flags.apply_to(&mut submit)?;
        if let Some(archive) = archive {
            if !self.sending.dry_run {
                archive.store(session, &submit.project).await?;
            }
            self.sending.upload_summary = Some(archive.summary());
        }
        self.sending.send(session, output, submit, |refusal| refusal).await
    }
}

/// Takes the name out of `type=TYPE,name=NAME`. The type is ignored, because a name is unique among
/// data sources of all types.
fn data_source_name(value: &str) -> String {
    value.split(',').find_map(|field| field.strip_prefix("name=")).unwrap_or(value).to_owned()
}
