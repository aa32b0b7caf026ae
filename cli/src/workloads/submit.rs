//! `allot training submit`.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use allot_bus_schemas::{
    Compute, DryRun, ExtendedResource, NamedValue, Preemptibility, Priority, ReadOutput, SubmitWorkload, TaintEffect,
    Toleration, TolerationOperator, Word, WorkloadKind, WorkloadSpec, WorkloadView, action, question,
};
use anyhow::Context;
use clap::Args;

use super::{Target, container::Container, logs::Reader, show};
use crate::{
    arguments::{key_value, seconds, word},
    objects::At,
    output::{Output, printable},
    session::Session,
};

#[derive(Args)]
#[command(after_help = "Example:\n  allot training submit first -g 1 --working-dir . --wait -- python3 train.py")]
pub struct Submit {
    #[command(flatten)]
    workload: Target,
    /// The program and its arguments. No shell reads them
    #[arg(last = true, value_name = "COMMAND")]
    words: Vec<String>,
    /// Run in this container image, on a node that can. Without one, the command is a host process
    #[arg(short, long)]
    image: Option<String>,
    /// COMMAND replaces the image's entrypoint, rather than being its arguments
    #[arg(short, long)]
    command: bool,
    /// Where it runs. For a host process, a relative path starts from here [default: the image's, or a new empty folder]
    #[arg(long, value_name = "PATH")]
    working_dir: Option<PathBuf>,
    /// Print its output, and exit with its status
    #[arg(long, conflicts_with = "dry_run")]
    wait: bool,
    /// Say where it would run and whom it would evict, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// How many GPUs [default: 0, or 1 with a portion or memory]
    #[arg(short, long, value_name = "COUNT", help_heading = "Resources")]
    gpu_devices_request: Option<u32>,
    /// Only this much of each GPU, from 0 to 1
    #[arg(long, alias = "gpu-memory-portion-request", value_name = "PORTION", help_heading = "Resources")]
    gpu_portion_request: Option<f64>,
    /// Only this much of each GPU's memory, such as 20G
    #[arg(long, value_name = "SIZE", help_heading = "Resources")]
    gpu_memory_request: Option<String>,
    /// How much of each GPU it may use while that is spare [default: its request]
    #[arg(long, alias = "gpu-memory-portion-limit", value_name = "PORTION", help_heading = "Resources")]
    gpu_portion_limit: Option<f64>,
    /// The same, as a size
    #[arg(long, value_name = "SIZE", help_heading = "Resources")]
    gpu_memory_limit: Option<String>,
    /// [default: 1 for each GPU]
    #[arg(long, value_name = "CORES", help_heading = "Resources")]
    cpu_core_request: Option<f64>,
    /// [default: 100Mi for each GPU]
    #[arg(long, value_name = "SIZE", help_heading = "Resources")]
    cpu_memory_request: Option<String>,
    /// It is slowed to this
    #[arg(long, value_name = "CORES", help_heading = "Resources")]
    cpu_core_limit: Option<f64>,
    /// It is killed beyond this
    #[arg(long, value_name = "SIZE", help_heading = "Resources")]
    cpu_memory_limit: Option<String>,
    /// Let a container's /dev/shm be as large as its memory, rather than 64Mi
    #[arg(long, help_heading = "Resources")]
    large_shm: bool,
    /// Something else that nodes offer, such as a NIC
    #[arg(long, value_name = "NAME=QUANTITY", value_parser = key_value, help_heading = "Resources")]
    extended_resource: Vec<(String, String)>,

    /// very-low, low, medium-low, medium, medium-high, high or very-high [default: low]
    #[arg(long, value_parser = word::<Priority>, help_heading = "Scheduling")]
    priority: Option<Priority>,
    /// preemptible or non-preemptible [default: preemptible below the priority high]
    #[arg(long, value_parser = word::<Preemptibility>, help_heading = "Scheduling")]
    preemptibility: Option<Preemptibility>,
    /// The pools to try, in order [default: the project's]
    #[arg(long, value_name = "POOLS", value_delimiter = ',', help_heading = "Scheduling")]
    node_pools: Vec<String>,
    /// Only nodes whose label run.ai/type has this value
    #[arg(long, value_name = "TYPE", help_heading = "Scheduling")]
    node_type: Option<String>,
    /// A taint that it tolerates, such as key=team,value=vision,effect=NoSchedule or key=team,operator=Exists
    #[arg(long, value_name = "FIELDS", value_parser = toleration, help_heading = "Scheduling")]
    toleration: Vec<Toleration>,
    /// How often to run it again if it fails [default: 0]
    #[arg(long, value_name = "COUNT", help_heading = "Scheduling")]
    backoff_limit: Option<u32>,
    /// The time between SIGTERM and SIGKILL when it is stopped [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = seconds, help_heading = "Scheduling")]
    termination_grace_period: Option<u32>,
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    label: Vec<(String, String)>,
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    annotation: Vec<(String, String)>,
    #[command(flatten)]
    container: Container,
}

fn toleration(text: &str) -> Result<Toleration, String> {
    let mut toleration = Toleration::default();
    for field in text.split(',') {
        let (name, value) = key_value(field)?;
        match name.as_str() {
            "key" => toleration.key = value,
            "value" => toleration.value = value,
            "operator" => toleration.set_operator(TolerationOperator::from_word(&value)?),
            "effect" => toleration.set_effect(TaintEffect::from_word(&value)?),
            other => return Err(format!("{other:?} is not known; use key, value, operator and effect")),
        }
    }
    Ok(toleration)
}

impl Submit {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        let (workload, wait, dry_run) = (self.workload.clone(), self.wait, self.dry_run);
        let action = action::Kind::SubmitWorkload(Box::new(self.into_action()?));
        if dry_run {
            output.preview(
                &session
                    .ask(question::Kind::DryRun(DryRun { actions: vec![action.into()], clusters: Vec::new() }))
                    .await?
                    .previews,
            )?;
            return Ok(ExitCode::SUCCESS);
        }
        let results = session.send([action]).await?;
        if wait {
            return see_through(session, workload, results.first().map_or(0, |result| result.id), output).await;
        }
        // The submission stands whether or not anything can be learned of it now.
        match workload.describe(session, At::default()).await {
            Ok(view) => output.one(&view, || printable(&first_news(&view)))?,
            Err(_) => output.result(&results)?,
        }
        Ok(ExitCode::SUCCESS)
    }

    fn into_action(self) -> anyhow::Result<SubmitWorkload> {
        let named =
            |pairs: Vec<(String, String)>| pairs.into_iter().map(|(name, value)| NamedValue { name, value }).collect();
        let resources =
            self.extended_resource.into_iter().map(|(resource, quantity)| ExtendedResource { resource, quantity });
        let compute = Compute {
            gpu_devices_request: self.gpu_devices_request,
            gpu_portion_request: self.gpu_portion_request,
            gpu_memory_request: self.gpu_memory_request,
            cpu_core_request: self.cpu_core_request,
            cpu_memory_request: self.cpu_memory_request,
            gpu_portion_limit: self.gpu_portion_limit,
            gpu_memory_limit: self.gpu_memory_limit,
            cpu_core_limit: self.cpu_core_limit,
            cpu_memory_limit: self.cpu_memory_limit,
            large_shm_request: self.large_shm,
            extended_resources: resources.collect(),
            ..Compute::default()
        };
        let (command, args) =
            if self.image.is_none() || self.command { (self.words, Vec::new()) } else { (Vec::new(), self.words) };
        let from_here = |path| if self.image.is_none() { std::path::absolute(path) } else { Ok(path) };
        let working_dir = self.working_dir.map(from_here).transpose()?.unwrap_or_default();
        let spec = WorkloadSpec {
            command,
            args,
            image: self.image.unwrap_or_default(),
            working_dir: working_dir
                .into_os_string()
                .into_string()
                .map_err(|_| anyhow::anyhow!("--working-dir is not UTF-8; rename it"))?,
            compute: Some(compute),
            node_type: self.node_type.unwrap_or_default(),
            tolerations: self.toleration,
            priority_class: self.priority.unwrap_or_default().into(),
            preemptibility: self.preemptibility.unwrap_or_default().into(),
            node_pools: self.node_pools,
            annotations: named(self.annotation),
            labels: named(self.label),
            backoff_limit: self.backoff_limit,
            termination_grace_period_seconds: self.termination_grace_period,
            ..self.container.into_spec()
        };
        let Target { name, project } = self.workload;
        Ok(SubmitWorkload {
            kind: WorkloadKind::Training.into(),
            name,
            project,
            spec: Some(spec),
            ..SubmitWorkload::default()
        })
    }
}

/// With a format for programs, standard output is kept for the workload's description.
async fn see_through(session: &Session, workload: Target, id: u64, output: Output) -> anyhow::Result<ExitCode> {
    let sink = &mut Unheeded(if output.is_table() { Box::new(io::stdout()) } else { Box::new(io::stderr()) });
    let Target { name, project } = workload;
    let next = ReadOutput { project, name, workload_id: id, attempt: Some(1), ..ReadOutput::default() };
    let finished = Reader { session, next, sink, chatty: output.is_table() }.follow().await;
    let finished = finished.context("it was submitted, but could not be followed to its end")?;
    if !output.is_table() {
        output.one(&finished, String::new)?;
    } else if let Some(reason) = finished.reason.as_ref().filter(|reason| reason.code != "failed") {
        crate::output::note(&format!("allot: {}: {}", reason.code, reason.message));
    }
    Ok(finished.exit_code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}

/// The workload's status is still wanted when nobody reads its output any more.
struct Unheeded(Box<dyn Write>);

impl Write for Unheeded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0.write_all(bytes).and_then(|()| self.0.flush()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
            _ => Ok(bytes.len()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn first_news(workload: &WorkloadView) -> String {
    let news = match (&workload.reason, show::nodes(workload)) {
        (Some(reason), _) => format!("{} ({}): {}", workload.phase().word(), reason.code, reason.message),
        (None, nodes) => format!("{} on {}", workload.phase().word(), nodes.unwrap_or_default()),
    };
    format!("{}/{} submitted. {news}", workload.project, workload.name)
}
