//! Starts and stops the processes of a cluster on one machine, in the right order.
//!
//! Starting has two steps. [`LocalCluster::start_bus`] starts NATS. The caller can then check or
//! restore the log, while nothing else is writing to it. [`LocalCluster::start_services`] starts
//! the services, enrolls the nodes and starts their agents. [`LocalCluster::stop`] goes in the
//! opposite order, and must be called even if starting failed.

use std::{collections::BTreeSet, time::Duration};

use allot_bus::{presence, service::Bus};
use allot_bus_schemas::{
    ApplyProject, Component, ComponentKind, DEFAULT, EnrollNode, EntityType, ErrorCode, GetStatus,
    List, Named, Refusal, Status, action::Kind, question,
};
use allot_client::{Client, ConfigFile, new_command};
use allot_domain::{access::FIRST_ADMINISTRATOR, list_first_names};
use allot_event_log::{Log, SeenHead, remembered_head, snapshots::Snapshots};
use allot_node_agent::{Identity, Node, Pods, Runtime, Settings};
use anyhow::{Context, anyhow};
use tokio::{sync::watch, task::JoinSet, time::sleep};

use super::{
    layout::Layout,
    nodes::Nodes,
    processes,
    setup::Setup,
    supervisor::{Child, Health},
};
use crate::{nats_server, progress::note};

/// How often to check whether a step of starting is done.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// How often to check, while starting, whether a child keeps crashing.
const CRASH_CHECK_INTERVAL: Duration = Duration::from_millis(200);

/// Starting fails once a child has crashed this many times in a row.
const MAX_CRASHES_AT_START: u32 = 5;

/// A large cluster is enrolled in several commands, because the size of a command is limited.
const ENROLLMENTS_PER_COMMAND: usize = 500;

pub struct LocalCluster {
    setup: Setup,
    /// Whether to make the user `admin` a system administrator again.
    pub restore_admin: bool,
    /// The users whose workloads run under the Unix account of this process.
    pub trusted_users: BTreeSet<String>,
    nats_servers: Vec<Child>,
    services: Vec<Child>,
    agents: Vec<Child>,
    /// Tasks that announce each NATS server for `allot status`, as Allot's services announce
    /// themselves. NATS does not report its process id.
    announcers: JoinSet<()>,
}

impl LocalCluster {
    pub fn new(setup: Setup) -> Self {
        Self {
            setup,
            restore_admin: false,
            trusted_users: BTreeSet::from([FIRST_ADMINISTRATOR.to_owned()]),
            nats_servers: Vec::new(),
            services: Vec::new(),
            agents: Vec::new(),
            announcers: JoinSet::new(),
        }
    }

    pub fn layout(&self) -> &Layout {
        &self.setup.layout
    }

    pub fn nodes(&self) -> Nodes {
        self.setup.record.nodes
    }

    /// Returns the newest commit that each service saw before it last stopped. A log that lacks one
    /// of them has lost commits.
    pub fn remembered_heads(&self) -> Vec<SeenHead> {
        let mut heads = Vec::new();
        for replica in 0..self.setup.record.servers.len() {
            let projections = self.layout().of_replica("projections", replica);
            let snapshots = Snapshots::new(&projections.join("snapshots"));
            heads.push(remembered_head(&projections, &snapshots));
            heads.extend(SeenHead::read(&self.layout().of_replica("control", replica)));
        }
        heads
    }

    /// Returns whether a cluster has run in this folder before.
    pub fn had_a_log(&self) -> bool {
        self.setup.record.has_first_project
    }

    /// Notes that the cluster starts again with an empty log, so that the project `default` is
    /// created again.
    pub fn forget_log(&mut self) {
        self.setup.record.has_first_project = false;
    }

    /// Starts the NATS servers, and returns once the log's stream has a leader.
    pub async fn start_bus(&mut self) -> anyhow::Result<()> {
        // Hollow nodes only pretend to run pods, so their agents would not take over the real
        // processes that an earlier start left running.
        if self.nodes().are_hollow() {
            self.stop_workloads().await;
        }
        let program = tokio::task::spawn_blocking(nats_server::find).await??;
        for replica in 0..self.setup.record.servers.len() {
            self.nats_servers.push(processes::start_nats(&self.setup, &program, replica)?);
        }

        let config = self.setup.deployment().service(0)?;
        let see_server_log = || format!("see {}", self.layout().bus().join("server.log").display());
        let bus = self
            .wait_for(async || Ok(Bus::connect(&config, "up").await.ok()))
            .await
            .with_context(see_server_log)?;
        let create_stream = async { Log::open(&bus).await?.ensure().await };
        tokio::select! {
            created = create_stream => created.with_context(see_server_log)?,
            error = self.crash_loop() => return Err(error.context(see_server_log())),
        }
        for server in &self.nats_servers {
            let component =
                watch::Sender::new(nats_component(&server.name, *server.health.borrow()));
            self.announcers.spawn(presence::announce(bus.internal.clone(), component.subscribe()));
            self.announcers.spawn(track_restarts(
                server.name.clone(),
                server.health.clone(),
                component,
            ));
        }
        Ok(())
    }

    /// Starts everything except NATS. Once every node is ready, it returns the administrator's
    /// connection and the cluster's status.
    pub async fn start_services(&mut self) -> anyhow::Result<(Client, Status)> {
        for replica in 0..self.setup.record.servers.len() {
            self.services.push(processes::start_control(&self.setup, replica, self.restore_admin)?);
            self.services.push(processes::start_projections(&self.setup, replica)?);
            self.services.push(processes::start_gateway(&self.setup, replica)?);
        }
        let config = ConfigFile::load(&self.layout().admin_config())?;
        let client = self
            .wait_for(async || Client::connect(config.clone()).await.map(Some))
            .await
            .map_err(explain_admin_lockout)?;
        self.enroll_nodes(&client).await.map_err(explain_admin_lockout)?;
        self.remove_surplus_nodes(&client).await?;
        self.agents = processes::start_agents(&self.setup, &self.trusted_users)?;
        let status_once_ready = async || {
            let answer = client.ask_all(question::Kind::Status(GetStatus {})).await?;
            Ok(answer.status.filter(|status| self.is_ready(status)))
        };
        let status = self.wait_for(status_once_ready).await?;
        Ok((client, status))
    }

    /// Stops the workloads and all of the cluster's processes.
    pub async fn stop(&mut self) {
        // The agents stop first, so that they start nothing new while the workloads are stopping.
        Child::stop_all(self.agents.drain(..)).await;
        self.stop_workloads().await;
        self.stop_but_leave_workloads().await;
    }

    /// Stops the cluster's processes. The workloads keep running, and the next start takes them
    /// over.
    pub async fn stop_but_leave_workloads(&mut self) {
        Child::stop_all(self.agents.drain(..)).await;
        self.announcers.shutdown().await;
        Child::stop_all(self.services.drain(..)).await;
        Child::stop_all(self.nats_servers.drain(..)).await;
    }

    async fn stop_workloads(&self) {
        let mut stopping = JoinSet::new();
        for name in self.setup.record.node_seeds.keys() {
            let folder = self.layout().node(name);
            if folder.exists() {
                stopping.spawn(async move { anyhow::Ok(Pods::open(&folder)?.stop_all().await?) });
            }
        }
        for error in stopping.join_all().await.into_iter().filter_map(Result::err) {
            note(&format!("some workloads may still be running: {error:#}"));
        }
    }

    /// Enrolls every node, and on the first start creates the project `default`.
    async fn enroll_nodes(&mut self, client: &Client) -> anyhow::Result<()> {
        let deployment = self.setup.deployment();
        let mut actions = Vec::new();
        for (name, seed) in &self.setup.record.node_seeds {
            let login = deployment.client(seed).login()?;
            actions.push(Kind::EnrollNode(EnrollNode { name: name.clone(), login }));
        }
        if !self.setup.record.has_first_project {
            let project = ApplyProject { name: DEFAULT.into(), ..ApplyProject::default() };
            actions.push(Kind::ApplyProject(project));
        }
        for chunk in actions.chunks(ENROLLMENTS_PER_COMMAND) {
            let command = new_command(chunk.to_vec());
            self.wait_for(async || client.send(&command).await.map(Some)).await?;
        }
        self.setup.record.has_first_project = true;
        self.setup.save()
    }

    /// Drains and deletes the nodes that an earlier start had and this one does not ask for.
    async fn remove_surplus_nodes(&mut self, client: &Client) -> anyhow::Result<()> {
        let wanted = BTreeSet::from_iter(self.nodes().names());
        let surplus: Vec<_> =
            self.setup.record.node_seeds.extract_if(.., |name, _| !wanted.contains(name)).collect();
        let Some(names) = list_first_names(surplus.iter().map(|(name, _)| name)) else {
            return Ok(());
        };
        note(&format!(
            "removing {names}, which this start does not ask for; their work queues again"
        ));
        for (name, _) in &surplus {
            client.send(&new_command([Kind::DrainNode(Named { name: name.clone() })])).await?;
        }
        for (name, seed) in surplus {
            if self.wait_for(async || has_pods(client, &name).await.map(Some)).await? {
                self.run_agent_until_drained(client, &name, &seed).await?;
            }
            client.send(&new_command([Kind::DeleteNode(Named { name })])).await?;
        }
        self.setup.save()
    }

    /// Runs a node's agent inside this process, since only the agent can stop the node's pods and
    /// report that they have ended.
    async fn run_agent_until_drained(
        &self,
        client: &Client,
        name: &str,
        seed: &str,
    ) -> anyhow::Result<()> {
        let config = self.setup.deployment().client(seed);
        let settings = Settings { simulate_gpus: Some(0), ..Settings::without_flags()? };
        let identity = Identity {
            folder: self.layout().node(name),
            file: self.layout().agent_config(name),
            login: config.login()?,
        };
        let pods = Pods::open(&identity.folder)?;
        let node = Node::open(settings, identity, pods).await?;
        let is_drained = async || Ok(if has_pods(client, name).await? { None } else { Some(()) });
        tokio::select! {
            ended = allot_node_agent::run(config.into(), Runtime::Host(node)) => ended,
            drained = self.wait_for(is_drained) => drained,
        }
    }

    fn children(&self) -> impl Iterator<Item = &Child> {
        self.nats_servers.iter().chain(&self.services).chain(&self.agents)
    }

    /// Returns whether every child has announced itself, and a control service leads. An agent
    /// announces itself only after it has reported its node and taken over its pods.
    fn is_ready(&self, status: &Status) -> bool {
        let pids: BTreeSet<_> = self.children().map(|child| child.health.borrow().pid).collect();
        let announced: Vec<_> =
            status.components.iter().filter(|component| pids.contains(&component.pid)).collect();
        let expected = self.nats_servers.len() + self.services.len() + self.nodes().names().len();
        let has_leader = announced
            .iter()
            .any(|component| component.kind() == ComponentKind::Control && component.leader);
        announced.len() == expected && has_leader
    }

    /// Calls `probe` until it returns a value. It fails if the probe gets a refusal that is not
    /// transient, or if a child keeps crashing.
    async fn wait_for<T>(
        &self,
        probe: impl AsyncFn() -> Result<Option<T>, Refusal>,
    ) -> anyhow::Result<T> {
        let polling = async {
            loop {
                match probe().await {
                    Ok(Some(value)) => return Ok(value),
                    Err(refusal) if !refusal.is_transient() => return Err(refusal.into()),
                    _ => sleep(POLL_INTERVAL).await,
                }
            }
        };
        tokio::select! {
            outcome = polling => outcome,
            error = self.crash_loop() => Err(error),
        }
    }

    /// Completes only if a child keeps crashing, and returns an error that names it.
    async fn crash_loop(&self) -> anyhow::Error {
        loop {
            sleep(CRASH_CHECK_INTERVAL).await;
            for child in self.children() {
                if child.health.borrow().consecutive_crashes >= MAX_CRASHES_AT_START {
                    return anyhow!("{} cannot start; its own messages say why", child.name);
                }
            }
        }
    }
}

async fn has_pods(client: &Client, node_name: &str) -> Result<bool, Refusal> {
    let filter =
        List { r#type: EntityType::Node.into(), name: node_name.to_owned(), ..List::default() };
    let answer = client.ask_all(question::Kind::List(filter)).await?;
    Ok(answer.nodes.iter().any(|node| node.pods > 0))
}

fn explain_admin_lockout(error: anyhow::Error) -> anyhow::Error {
    let message = "`allot up` acts as the user admin, who is deleted, disabled or no longer a \
        system administrator; add --restore-admin";
    match error.downcast_ref().map(Refusal::code) {
        Some(code @ (ErrorCode::Unauthenticated | ErrorCode::Forbidden)) => {
            Refusal::new(code, message).into()
        }
        _ => error,
    }
}

/// Keeps a NATS server's announcement up to date as its process id changes.
async fn track_restarts(
    name: String,
    mut health: watch::Receiver<Health>,
    component: watch::Sender<Component>,
) {
    while health.changed().await.is_ok() {
        component.send_replace(nats_component(&name, *health.borrow_and_update()));
    }
}

fn nats_component(name: &str, health: Health) -> Component {
    Component {
        kind: ComponentKind::Bus.into(),
        name: name.into(),
        pid: health.pid,
        ..Component::default()
    }
}
