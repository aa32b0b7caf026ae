//! Timing a page of workloads, and one workload by its name, as users ask for them: with the
//! command line and through the REST API.

use std::{
    env,
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use allot_bus_schemas::WorkloadName;
use allot_client::{ConfigFile, fetch_token, http::agent_for};
use anyhow::ensure;
use tokio::process::Command;

use super::stage::{Meter, Stage};
use crate::session::Session;

const PAGE_SIZE: usize = 50;

/// Each kind of request is sent this many times, for places spread evenly over the list.
const SAMPLES: usize = 20;

const HTTP_TIMEOUT: Duration = Duration::from_secs(60);

/// `jobs` are all the cluster's workloads, the oldest first.
pub async fn measure(
    session: &Session,
    admin_config: &Path,
    jobs: &[WorkloadName],
) -> anyhow::Result<Vec<Stage>> {
    let config = ConfigFile::load(admin_config)?.config;
    let authorization = format!("Bearer {}", fetch_token(&config).await?.jwt);
    let agent = agent_for(&config.url, HTTP_TIMEOUT);
    let get = async |query: String| {
        let url = format!("{}/api/v1/workloads?{query}", config.url);
        let request = agent.get(&url).header("Authorization", &authorization);
        let fetch = move || {
            let mut response = request.call()?;
            ensure!(response.status().is_success(), "{url} answered {}", response.status());
            response.body_mut().read_to_vec()?;
            Ok(())
        };
        tokio::task::spawn_blocking(fetch).await?
    };
    let run = async |arguments: String| {
        let mut command = Command::new(env::current_exe()?);
        command.args(arguments.split(' ')).env("ALLOT_CONFIG", admin_config);
        let status = command.env_remove("ALLOT_CLUSTER").stdout(Stdio::null()).status().await?;
        ensure!(status.success(), "`allot {arguments}` failed");
        Ok(())
    };

    let stage = Sampler { session, job_count: jobs.len() };
    Ok(vec![
        stage
            .time("a page by CLI", |at| {
                run(format!("workload list -A --limit {PAGE_SIZE} --offset {at}"))
            })
            .await?,
        stage.time("a page by REST", |at| get(format!("limit={PAGE_SIZE}&offset={at}"))).await?,
        stage
            .time("one by CLI", |at| {
                run(format!("workload describe {} -p {}", jobs[at].name, jobs[at].project))
            })
            .await?,
        stage.time("one by REST", |at| get(format!("filterBy=name=={}", jobs[at].name))).await?,
    ])
}

struct Sampler<'a> {
    session: &'a Session,
    job_count: usize,
}

impl Sampler<'_> {
    /// `request` is given a position in the list of jobs.
    async fn time<Request: Future<Output = anyhow::Result<()>>>(
        &self,
        name: &str,
        request: impl Fn(usize) -> Request,
    ) -> anyhow::Result<Stage> {
        // The first request opens connections and builds indexes, and is not timed.
        request(0).await?;
        let meter = Meter::start(self.session, format!("{name}, of {}", self.job_count)).await?;
        for sample in 0..SAMPLES {
            meter.time(request(sample * self.job_count / SAMPLES)).await?;
        }
        meter.finish(SAMPLES, Instant::now())
    }
}
