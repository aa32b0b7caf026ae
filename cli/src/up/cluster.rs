//! Starting and stopping a cluster on one machine, in the right order.

use std::{collections::BTreeSet, ffi::OsString, time::Duration};

use allot_bus::{presence, service::Bus};
use allot_bus_schemas::{
    ApplyProject, Component, ComponentKind, DEFAULT, EnrollNode, ErrorCode, List, Named, NodeView,
    Refusal, Status, action::Kind,
};
use allot_client::{Client, ConfigFile, new_command};
use allot_domain::access::FIRST_ADMINISTRATOR;
use allot_event_log::{Log, SeenHead, remembered_head, snapshots::Snapshots};
use allot_node_agent::{Identity, Node, Pods, Runtime, Settings};
use anyhow::{Context, bail};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    Nodes, Setup, nats_server,
    setup::replica_name,
    supervisor::{Child, Health},
};
use crate::{
    backup::{LogStart, Memory, RestoreFirst},
    objects, output,
    session::Session,
    status,
};

const POLL: Duration = Duration::from_millis(20);

/// While starting, a child that has died this often is not going to work.
const HOPELESS_AFTER: u32 = 5;

const ENROLLED_AT_ONCE: usize = 500;

macro_rules! words {
    ($($word:expr),* $(,)?) => { vec![$(OsString::from($word)),*] };
}

pub struct LocalCluster {
    setup: Setup,
    pub restore_admin: bool,
    pub restore: RestoreFirst,
    /// The users whose workloads run as whoever runs this.
    pub trusted_users: BTreeSet<String>,
    bus: Vec<Child>,
    services: Vec<Child>,
    agents: Vec<Child>,
    /// The bus cannot tell its own process id, so that is announced from here.
    announcers: JoinSet<()>,
}

impl LocalCluster {
    pub fn new(setup: Setup) -> Self {
        Self {
            setup,
            restore_admin: false,
            restore: RestoreFirst::default(),
            trusted_users: BTreeSet::from([FIRST_ADMINISTRATOR.to_owned()]),
            bus: Vec::new(),
            services: Vec::new(),
            agents: Vec::new(),
            announcers: JoinSet::new(),
        }
    }

    pub fn nodes(&self) -> Nodes {
        self.setup.record.nodes
    }

    /// Returns the administrator's session once every node is ready. Call [`Self::stop`] whatever comes of it.
    pub async fn start(&mut self) -> anyhow::Result<(Session, Status)> {
        // Hollow agents would know nothing of the processes that an earlier start left running.
        if matches!(self.nodes(), Nodes::Simulated { hollow: true, .. }) {
            self.stop_workloads().await;
        }
        self.start_bus().await?;
        self.recover().await?;
        self.start_services()?;
        let config = ConfigFile::load(&self.setup.layout.admin_config())?;
        let client = self
            .wait_for(async || Client::connect(config.clone()).await.map(Some))
            .await
            .map_err(shut_out)?;
        self.enroll(&client).await.map_err(shut_out)?;
        let session = Session::with_client(client);
        self.remove_surplus_nodes(&session).await?;
        self.start_agents()?;
        let status = self
            .wait_for(async || {
                Ok(Some(status::get(&session).await?).filter(|status| self.is_complete(status)))
            })
            .await?;
        Ok((session, status))
    }

    /// Restores the log if that is asked for, and makes sure that it has lost nothing that was not given up.
    async fn recover(&mut self) -> anyhow::Result<()> {
        let layout = &self.setup.layout;
        let mut heads = Vec::new();
        for replica in 0..self.setup.record.servers.len() {
            let projections = layout.of_replica("projections", replica);
            let snapshots = Snapshots::new(&projections.join("snapshots"));
            heads.push(remembered_head(&projections, &snapshots));
            heads.extend(SeenHead::read(&layout.of_replica("control", replica)));
        }
        let memory = Memory { heads, had_a_log: self.setup.record.has_first_project };
        let outcome =
            self.restore.run(&layout.config("control.json"), self.restore_admin, memory).await?;
        if outcome == LogStart::Anew {
            self.setup.record.has_first_project = false;
        }
        Ok(())
    }

    /// The agents go first, so that nothing new starts while the workloads stop.
    pub async fn stop(&mut self, with_workloads: bool) {
        Child::stop_all(self.agents.drain(..)).await;
        if with_workloads {
            self.stop_workloads().await;
        }
        self.announcers.shutdown().await;
        Child::stop_all(self.services.drain(..)).await;
        Child::stop_all(self.bus.drain(..)).await;
    }

    async fn stop_workloads(&self) {
        let mut stopping = JoinSet::new();
        let folders = self.setup.record.node_seeds.keys().map(|name| self.setup.layout.node(name));
        for folder in folders.filter(|folder| folder.exists()) {
            stopping.spawn(async move { anyhow::Ok(Pods::open(&folder)?.stop_all().await?) });
        }
        for error in stopping.join_all().await.into_iter().filter_map(Result::err) {
            output::note(&format!("some workloads may still be running: {error:#}"));
        }
    }

    /// Returns once the log's stream has a leader.
    async fn start_bus(&mut self) -> anyhow::Result<()> {
        let server = tokio::task::spawn_blocking(nats_server::find).await??;
        let (layout, deployment) = (&self.setup.layout, self.setup.deployment());
        for replica in 0..deployment.replicas {
            let words = words![&server, "--config", layout.replica_config("bus", replica, "conf")];
            self.bus.push(Child::start(
                &replica_name("bus", replica),
                std::env::current_exe()?,
                words,
            ));
        }

        let config = deployment.service(0)?;
        let bus = self.wait_for(async || Ok(Bus::connect(&config, "up").await.ok())).await;
        let see = || format!("see {}", layout.bus().join("server.log").display());
        let bus = bus.with_context(see)?;
        tokio::select! {
            ensured = async { Log::open(&bus).await?.ensure().await } => ensured.with_context(see)?,
            hopeless = self.wait_for(async || Ok(None::<()>)) => hopeless.with_context(see)?,
        }
        for child in &self.bus {
            let component = watch::Sender::new(bus_component(&child.name, *child.health.borrow()));
            self.announcers.spawn(mirror(
                child.name.clone(),
                child.health.clone(),
                component.clone(),
            ));
            self.announcers.spawn(presence::announce(bus.internal.clone(), component.subscribe()));
        }
        Ok(())
    }

    fn start_services(&mut self) -> anyhow::Result<()> {
        let (layout, servers) = (&self.setup.layout, &self.setup.record.servers);
        let mut gateway =
            words!["--listen", format!("127.0.0.1:{}", self.setup.record.gateway_port)];
        gateway.extend(
            servers
                .iter()
                .map(|ports| format!("--bus-websocket=ws://127.0.0.1:{}", ports.websockets).into()),
        );
        gateway.extend((servers.len() > 1).then(|| "--share-port".into()));
        for replica in 0..servers.len() {
            let (folder, own) = (layout.of_replica("projections", replica), |stem| {
                layout.replica_config(stem, replica, "json")
            });
            let mut control = words![
                "--dir",
                layout.of_replica("control", replica),
                "--snapshots",
                folder.join("snapshots")
            ];
            control.extend(self.restore_admin.then(|| "--restore-admin".into()));
            for (service, config, flags) in [
                ("control", own("control"), control),
                ("projections", own("projections"), words!["--dir", folder]),
                ("gateway", layout.config("gateway.json"), gateway.clone()),
            ] {
                let name = replica_name(service, replica);
                let words = words![service, "--config", config, "--name", &name];
                self.services.push(subcommand(&name, [words, flags].concat())?);
            }
        }
        Ok(())
    }

    fn start_agents(&mut self) -> anyhow::Result<()> {
        let layout = &self.setup.layout;
        let driver = match self.nodes() {
            Nodes::ThisMachine => Vec::new(),
            Nodes::Simulated { gpus, hollow: false, .. } => {
                words!["--simulate-gpus", gpus.to_string()]
            }
            Nodes::Simulated { gpus, hollow: true, .. } => {
                let words = words![
                    "hollow-agents",
                    "--configs",
                    layout.config("hollow-agents.json"),
                    "--gpus",
                    gpus.to_string()
                ];
                self.agents.push(subcommand("the hollow agents", words)?);
                return Ok(());
            }
        };
        let trust: Vec<OsString> =
            self.trusted_users.iter().map(|user| format!("--trust={user}").into()).collect();
        for name in self.nodes().names() {
            let words = words![
                "agent",
                "--image-records",
                layout.config("images"),
                "--publish-address=127.0.0.1",
                format!("--storage-class=local={}", layout.volumes().display()),
                "--config",
                layout.config(&format!("{name}.json")),
                "--dir",
                layout.node(&name)
            ];
            self.agents.push(subcommand(
                &format!("the agent of {name}"),
                [words, trust.clone(), driver.clone()].concat(),
            )?);
        }
        Ok(())
    }

    async fn enroll(&mut self, client: &Client) -> anyhow::Result<()> {
        let enrollment = |(name, seed): (&String, &String)| {
            Ok::<_, Refusal>(Kind::EnrollNode(EnrollNode {
                name: name.clone(),
                login: self.setup.deployment().client(seed).login()?,
            }))
        };
        let mut actions =
            self.setup.record.node_seeds.iter().map(enrollment).collect::<Result<Vec<_>, _>>()?;
        if !self.setup.record.has_first_project {
            actions.push(Kind::ApplyProject(ApplyProject {
                name: DEFAULT.into(),
                ..ApplyProject::default()
            }));
        }
        for chunk in actions.chunks(ENROLLED_AT_ONCE) {
            let command = new_command(chunk.to_vec());
            self.wait_for(async || client.send(&command).await.map(Some)).await?;
        }
        self.setup.record.has_first_project = true;
        self.setup.save()
    }

    /// Nodes of an earlier start that are no longer asked for. Each gets an agent for as long as it takes to drain.
    async fn remove_surplus_nodes(&mut self, session: &Session) -> anyhow::Result<()> {
        let wanted = BTreeSet::from_iter(self.nodes().names());
        let surplus: Vec<_> =
            self.setup.record.node_seeds.extract_if(.., |name, _| !wanted.contains(name)).collect();
        let Some(names) = allot_domain::name_some(surplus.iter().map(|(name, _)| name)) else {
            return Ok(());
        };
        output::note(&format!(
            "removing {names}, which this start does not ask for; their work queues again"
        ));
        for (name, _) in &surplus {
            session.send([Kind::DrainNode(Named { name: name.clone() })]).await?;
        }
        for (name, seed) in surplus {
            let is_empty = async || {
                let node: NodeView =
                    objects::describe(session, List { name: name.clone(), ..List::default() })
                        .await?;
                Ok((node.pods == 0).then_some(()))
            };
            if self.wait_for(async || is_empty().await.map(Some)).await?.is_none() {
                let (config, folder) =
                    (self.setup.deployment().client(&seed), self.setup.layout.node(&name));
                let settings = Settings { simulate_gpus: Some(0), ..Settings::usual()? };
                let (pods, file) =
                    (Pods::open(&folder)?, self.setup.layout.config(&format!("{name}.json")));
                let node =
                    Node::open(settings, Identity { folder, file, login: config.login()? }, pods)
                        .await?;
                tokio::select! {
                    ended = allot_node_agent::run(config.into(), Runtime::Host(node)) => ended?,
                    emptied = self.wait_for(is_empty) => emptied?,
                }
            }
            session.send([Kind::DeleteNode(Named { name })]).await?;
        }
        self.setup.save()
    }

    /// An agent sends its first heartbeat once it has reported its node and taken up its pods.
    fn is_complete(&self, status: &Status) -> bool {
        let children = self.bus.iter().chain(&self.services).chain(&self.agents);
        let pids: BTreeSet<_> = children.map(|child| child.health.borrow().pid).collect();
        let own = || status.components.iter().filter(|component| pids.contains(&component.pid));
        own().count() == self.bus.len() + self.services.len() + self.nodes().names().len()
            && own().any(|component| component.kind() == ComponentKind::Control && component.leader)
    }

    /// Tries until the probe has an answer or a lasting refusal, for as long as every child looks able to start.
    async fn wait_for<T>(
        &self,
        probe: impl AsyncFn() -> Result<Option<T>, Refusal>,
    ) -> anyhow::Result<T> {
        let answer = async {
            loop {
                match probe().await {
                    Ok(Some(answer)) => return Ok(answer),
                    Err(refusal) if !refusal.is_transient() => return Err(refusal.into()),
                    _ => sleep(POLL).await,
                }
            }
        };
        let mut answer = std::pin::pin!(answer);
        loop {
            if let Ok(outcome) = timeout(10 * POLL, &mut answer).await {
                return outcome;
            }
            let mut children = self.bus.iter().chain(&self.services).chain(&self.agents);
            if let Some(child) =
                children.find(|child| child.health.borrow().deaths >= HOPELESS_AFTER)
            {
                bail!("{} cannot start; its own messages say why", child.name);
            }
        }
    }
}

fn shut_out(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref().map(Refusal::code) {
        Some(code @ (ErrorCode::Unauthenticated | ErrorCode::Forbidden)) => Refusal::new(
            code,
            "`allot up` acts as the user admin, who is deleted, disabled or no longer a system administrator; add --restore-admin",
        )
        .into(),
        _ => error,
    }
}

fn subcommand(name: &str, words: Vec<OsString>) -> anyhow::Result<Child> {
    let allot = std::env::current_exe()?;
    Ok(Child::start(name, allot.clone(), [words![allot], words].concat()))
}

async fn mirror(
    name: String,
    mut health: watch::Receiver<Health>,
    component: watch::Sender<Component>,
) {
    while health.changed().await.is_ok() {
        component.send_replace(bus_component(&name, *health.borrow_and_update()));
    }
}

fn bus_component(name: &str, health: Health) -> Component {
    Component {
        kind: ComponentKind::Bus.into(),
        name: name.into(),
        pid: health.pid,
        ..Component::default()
    }
}
