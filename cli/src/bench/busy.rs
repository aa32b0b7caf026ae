//! The benchmark of the busy site, which [`BusySite`] describes.
//!
//! It starts as a site does after maintenance: every node is cordoned and the whole backlog waits.
//! A third of the nodes return one by one, and then the rest. Jobs then arrive and end at a steady
//! rate. Last, more jobs are queued, and requests that list the workloads are timed.

use std::{
    collections::VecDeque,
    path::Path,
    time::{Duration, Instant},
};

use allot_bus_schemas::{
    Named, NodePoolSettings, Refusal, Strategies, Strategy, SubmitWorkload, TimeBasedFairshare,
    WorkloadName, action::Kind,
};
use allot_simulator::BusySite;
use clap::Args;
use futures_util::future::try_join_all;
use tokio::time::{sleep, sleep_until};

use super::{
    ACTIONS_PER_COMMAND, lists,
    stage::{Meter, Stage},
};
use crate::{parsers::word, session::Session, status};

/// The cluster counts as settled once its log has not grown for this long.
const QUIET_PERIOD: Duration = Duration::from_millis(500);
const POLL_INTERVAL: Duration = Duration::from_millis(25);

#[derive(Args)]
#[group(id = "busy", conflicts_with = "uniform")]
pub struct Flags {
    /// How many seconds the stage lasts in which jobs arrive and end. A stage of over a minute
    /// includes a write of the usage history, which happens once a minute
    #[arg(long, default_value_t = 75, value_parser = clap::value_parser!(u32).range(1..=3_600))]
    seconds: u32,
    /// How many jobs arrive or end in each second
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=200))]
    rate: u32,
    /// Submit more jobs until there are this many, before timing the requests that list workloads
    #[arg(
        long,
        value_name = "COUNT",
        default_value_t = 30_000,
        value_parser = clap::value_parser!(u32).range(..=1_000_000)
    )]
    listed: u32,
    /// How nodes are chosen: binpack, spread or least-waste
    #[arg(long, value_name = "STRATEGY", default_value = "binpack", value_parser = word::<Strategy>)]
    placement: Strategy,
    /// Turn on time-based fair share
    #[arg(long)]
    time_based_fair_share: bool,
    /// The seed from which the projects and jobs are generated at random
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

struct Load<'a> {
    session: &'a Session,
    site: BusySite,
    /// The jobs that have been submitted and not deleted, the oldest first.
    jobs: VecDeque<WorkloadName>,
}

impl Flags {
    pub async fn run(
        &self,
        session: &Session,
        nodes: &[String],
        admin_config: &Path,
    ) -> anyhow::Result<Vec<Stage>> {
        let site = BusySite::new(nodes.len() as u32, self.seed);
        let mut load = Load { session, site, jobs: VecDeque::new() };
        load.set_up(nodes, self.pool_settings()).await?;

        let backlog = load.site.backlog(BusySite::DEMAND);
        let (first_nodes, other_nodes) = nodes.split_at(nodes.len().div_ceil(3));
        let mut stages = vec![
            load.submit(backlog).await?,
            load.uncordon(first_nodes, 1).await?,
            load.uncordon(other_nodes, ACTIONS_PER_COMMAND).await?,
            load.churn(self.seconds, self.rate).await?,
        ];
        let missing = (self.listed as usize).saturating_sub(load.jobs.len());
        if missing > 0 {
            let more = (0..missing).map(|_| load.site.job()).collect();
            stages.push(load.submit(more).await?);
        }
        stages.extend(lists::measure(session, admin_config, load.jobs.make_contiguous()).await?);
        Ok(stages)
    }

    fn pool_settings(&self) -> NodePoolSettings {
        let mut pool = NodePoolSettings {
            placement: Some(Strategies { gpu: self.placement.into(), ..Strategies::default() }),
            ..NodePoolSettings::default()
        };
        if self.time_based_fair_share {
            pool.time_based_fairshare = Some(TimeBasedFairshare::default());
        }
        pool
    }
}

impl Load<'_> {
    async fn set_up(&self, nodes: &[String], pool: NodePoolSettings) -> Result<(), Refusal> {
        let mut actions = Vec::new();
        for (number, name) in (0..).zip(nodes) {
            actions.push(BusySite::label_node(name.clone(), number));
            actions.push(Kind::CordonNode(Named { name: name.clone() }));
        }
        actions.extend(self.site.organization(pool));
        for batch in actions.chunks(ACTIONS_PER_COMMAND) {
            self.session.send(batch.to_vec()).await?;
        }
        Ok(())
    }

    async fn submit(&mut self, jobs: Vec<SubmitWorkload>) -> anyhow::Result<Stage> {
        let name = format!("{} jobs are submitted", jobs.len());
        let actions = jobs.into_iter().map(|job| self.arrival(job)).collect();
        self.send_and_settle(name, actions, ACTIONS_PER_COMMAND).await
    }

    async fn uncordon(&self, nodes: &[String], per_command: usize) -> anyhow::Result<Stage> {
        let name = format!("{} nodes return, {per_command} at a time", nodes.len());
        let actions = nodes.iter().map(|name| Kind::UncordonNode(Named { name: name.clone() }));
        self.send_and_settle(name, actions.collect(), per_command).await
    }

    /// Sends commands one after another. The stage ends with the last commit that they lead to.
    async fn send_and_settle(
        &self,
        name: String,
        actions: Vec<Kind>,
        per_command: usize,
    ) -> anyhow::Result<Stage> {
        let meter = Meter::start(self.session, name).await?;
        for batch in actions.chunks(per_command) {
            meter.time(self.session.send(batch.to_vec())).await?;
        }
        let mut last_commit_at = Instant::now();
        let mut position = status::get(self.session).await?.position;
        while last_commit_at.elapsed() < QUIET_PERIOD {
            sleep(POLL_INTERVAL).await;
            let latest = status::get(self.session).await?.position;
            if latest != position {
                position = latest;
                last_commit_at = Instant::now();
            }
        }
        meter.finish(actions.len(), last_commit_at)
    }

    /// Deletes the oldest job and submits a new one, in turns. Each command is sent on schedule,
    /// whether or not the earlier ones have been answered. So if the cluster stalls, that shows in
    /// the latency of every command that falls due meanwhile.
    async fn churn(&mut self, seconds: u32, rate: u32) -> anyhow::Result<Stage> {
        let mut actions = Vec::new();
        for number in 0..seconds * rate {
            let oldest = if number % 2 == 1 { self.jobs.pop_front() } else { None };
            actions.push(match oldest {
                Some(name) => Kind::DeleteWorkload(name),
                None => {
                    let job = self.site.job();
                    self.arrival(job)
                }
            });
        }

        let count = actions.len();
        let session = self.session;
        let meter = &Meter::start(session, format!("{rate} jobs arrive or end a second")).await?;
        let commands = (0..).zip(actions).map(|(number, action)| async move {
            let due = meter.started + Duration::from_secs(1) * number / rate;
            sleep_until(due.into()).await;
            meter.time(session.send([action])).await
        });
        try_join_all(commands).await?;

        let mut stage = meter.finish(count, Instant::now())?;
        let command = async || {
            let no_change = Kind::UncordonNode(Named { name: "node-1".into() });
            session.send([no_change]).await.map(drop)
        };
        meter.time_restart(&mut stage, session, command).await?;
        Ok(stage)
    }

    fn arrival(&mut self, job: SubmitWorkload) -> Kind {
        self.jobs.push_back(WorkloadName { project: job.project.clone(), name: job.name.clone() });
        Kind::SubmitWorkload(Box::new(job))
    }
}
