//! `allot demo`: two teams share four GPUs, on a real cluster that is thrown away afterwards.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use allot_bus_schemas::{
    Diff, EntityType, History, List, Moment, Phase, ProjectView, WorkloadView, moment,
    question::Kind,
};
use allot_deploy::local::{Layout, LocalCluster, Nodes, Setup};
use anyhow::Context;
use tokio::time::{sleep, timeout};

use crate::{
    backup::RestoreFirst,
    history::Brief,
    objects,
    output::{self, Output},
    session::Session,
    signals::stop_signal,
    status, up,
    workloads::{show::why, target::Target},
};

const PROJECTS: &str = "
- {kind: Project, name: team-a, quota: {default: {gpu: {deserved: 2}}}}
- {kind: Project, name: team-b, quota: {default: {gpu: {deserved: 2}}}}
";

/// The pause before each step, which gives the viewer time to read the previous one.
const READING_TIME: Duration = Duration::from_millis(1_500);
const START_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn run(output: Output) -> anyhow::Result<()> {
    let stop = stop_signal()?;
    let folder = tempfile::Builder::new().prefix("allot-demo-").tempdir()?;
    let nodes = Nodes::Simulated { count: 2, gpus: 2, hollow: false };
    let setup = Setup::prepare(&Layout::at(folder.path())?, 0, None, |_| Ok(nodes))?;
    let mut cluster = LocalCluster::new(setup);
    let play = async {
        let narrator = Narrator { is_enabled: output.is_table() };
        let opening = format!(
            "Starting a throwaway cluster with {nodes}. The jobs on it are real processes."
        );
        narrator.tell(&opening).await?;
        let (session, _) = up::start(&mut cluster, &RestoreFirst::default()).await?;
        narrator.play(&session, output).await
    };
    let outcome = tokio::select! {
        outcome = play => outcome,
        () = stop => Ok(()),
    };
    cluster.stop().await;
    outcome
}

/// Explains each step, and shows the command that a user would type for it.
struct Narrator {
    /// Narration is off for JSON, YAML and CSV, in which only the final list is printed.
    is_enabled: bool,
}

impl Narrator {
    async fn play(&self, session: &Session, output: Output) -> anyhow::Result<()> {
        self.tell("Two teams each get a quota of 2 GPUs.").await?;
        self.show("project create team-a --gpu-quota 2", "")?;
        self.show("project create team-b --gpu-quota 2", "")?;
        apply(session, PROJECTS).await?;

        self.tell(
            "Team A starts a job on 1 GPU, and one on 2. That is over its quota, but GPUs are \
             idle, so it borrows.",
        )
        .await?;
        self.submit(session, "a1", "team-a", 1).await?;
        self.submit(session, "a2", "team-a", 2).await?;
        self.tell("Team B starts a job on the last GPU. The cluster is full.").await?;
        self.submit(session, "b1", "team-b", 1).await?;
        let mut projects: Vec<ProjectView> = objects::list(session, List::default()).await?;
        projects.retain(|project| project.name.starts_with("team-"));
        self.show("project list", &output::table(&projects))?;
        let position = status::get(session).await?.position;
        let before: Option<Moment> = Some(moment::Kind::Position(position).into());

        self.tell(
            "Team B asks for its second GPU. It is within its quota, so Team A must give \
            back what it borrowed.",
        )
        .await?;
        self.submit(session, "b2", "team-b", 1).await?;
        let workloads: Vec<WorkloadView> = objects::list(session, List::default()).await?;
        self.show("workload list -A", &output::table(&workloads))?;

        self.tell("Every decision can be explained,").await?;
        let a1 = Target { name: "a1".into(), project: "team-a".into() };
        self.show("workload why a1 -p team-a", &why(&a1.fetch(session).await?))?;

        self.tell("because every step is an event in the log.").await?;
        let filter = History {
            entity_type: EntityType::Workload.into(),
            entity_name: "a1".into(),
            ..History::default()
        };
        let entries = session.ask(Kind::History(filter)).await?.history;
        self.show(
            "history --entity-name a1",
            &output::table(&entries.iter().map(Brief).collect::<Vec<_>>()),
        )?;
        let differences =
            session.ask(Kind::Diff(Diff { from: before, to: None })).await?.differences;
        self.show(&format!("diff {position}"), &output::table(&differences))?;

        self.tell(&format!(
            "So any past moment can be shown. This is the cluster at position {position}, before \
             the preemption."
        ))
        .await?;
        self.show(&format!("workload list -A --at {position}"), "")?;
        output.list::<WorkloadView>(
            &objects::list(session, List { at: before, ..List::default() }).await?,
        )
    }

    async fn submit(
        &self,
        session: &Session,
        name: &str,
        project: &str,
        gpus: u32,
    ) -> anyhow::Result<()> {
        self.show(&format!("training submit {name} -p {project} -g {gpus} -- sleep 600"), "")?;
        let spec = format!("{{command: sleep 600, compute: {{gpuDevicesRequest: {gpus}}}}}");
        apply(
            session,
            &format!("{{kind: Training, name: {name}, project: {project}, spec: {spec}}}"),
        )
        .await?;
        let target = Target { name: name.into(), project: project.into() };
        let running = async {
            while target.fetch(session).await?.phase() != Phase::Running {
                sleep(Duration::from_millis(20)).await;
            }
            anyhow::Ok(())
        };
        timeout(START_TIMEOUT, running).await.with_context(|| format!("{name} did not start"))?
    }

    async fn tell(&self, story: &str) -> io::Result<()> {
        if !self.is_enabled {
            return Ok(());
        }
        if io::stdout().is_terminal() {
            sleep(READING_TIME).await;
        }
        output::say(&format!("\n# {story}"))
    }

    fn show(&self, command: &str, answer: &str) -> io::Result<()> {
        if !self.is_enabled {
            return Ok(());
        }
        output::say(format!("$ allot {command}\n{answer}").trim_end())
    }
}

async fn apply(session: &Session, yaml: &str) -> anyhow::Result<()> {
    let manifests = allot_manifests::read(yaml.as_bytes())?;
    session.send(manifests.into_iter().map(|manifest| manifest.action)).await?;
    Ok(())
}
