//! The folders that workloads start in. They are kept in a stream beside the log, for as long as a workload names them.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use allot_bus_schemas::{Refusal, Upload, limits::MIB};
use allot_domain::{ProjectId, State};
use async_nats::jetstream::{
    self,
    stream::{Config, LastRawMessageErrorKind, Stream},
};
use futures_util::TryStreamExt;

use crate::{bus::Bus, live::Live, no_space::Sign, wall_clock};

const STREAM: &str = "ALLOT_UPLOADS";

/// They share the bus's disk with the log.
const MOST_BYTES: u64 = 8 << 30;

/// It counts parts, so small uploads count for more than they take.
const MOST_PARTS_OF_A_PROJECT: usize = 2_048;

/// One that no workload names may be about to be submitted.
const SPARED_FOR: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Uploads {
    jetstream: jetstream::Context,
    replicas: usize,
}

fn subject(project: impl ToString, sha256: &str, part: impl ToString) -> String {
    format!("allot.upload.{}.{sha256}.{}", project.to_string(), part.to_string())
}

fn unreachable(error: impl std::fmt::Display) -> Refusal {
    Refusal::unavailable(format!("the uploads cannot be reached ({error}); check the bus and its disk, and try again"))
}

async fn subjects(stream: &Stream<()>, filter: String) -> Result<Vec<String>, Refusal> {
    let all = stream.info_with_subjects(filter).await.map_err(unreachable)?;
    all.map_ok(|(subject, _)| subject).try_collect().await.map_err(unreachable)
}

/// Once for each spec of a workload that names one.
pub fn named(state: &State) -> impl Iterator<Item = (ProjectId, &Upload)> {
    state.workloads.values().flat_map(|own| {
        let specs = [&own.submitted.spec, &own.submitted.master_spec, &own.submitted.leader_spec];
        specs.into_iter().flatten().flat_map(|spec| &spec.upload).map(|upload| (own.project(), upload))
    })
}

impl Uploads {
    pub fn new(bus: &Bus) -> Self {
        Self { jetstream: jetstream::new(bus.internal.clone()), replicas: bus.replicas }
    }

    async fn stream(&self) -> Result<Stream<()>, Refusal> {
        self.jetstream.get_stream_no_info(STREAM).await.map_err(unreachable)
    }

    /// Creates the stream if there is none, and returns how many bytes it holds.
    async fn ensure(&self) -> Result<u64, Refusal> {
        let subjects_of_all = vec![subject("*", "*", "*")];
        let wanted = Config {
            name: STREAM.into(),
            subjects: subjects_of_all,
            max_messages_per_subject: 1,
            num_replicas: self.replicas,
            ..Config::default()
        };
        Ok(self.jetstream.get_or_create_stream(wanted).await.map_err(unreachable)?.cached_info().state.bytes)
    }

    pub async fn store(&self, project: ProjectId, sha256: &str, part: u32, data: Vec<u8>) -> Result<(), Refusal> {
        let stored = self.ensure().await?;
        let remedy = "delete finished workloads that have uploads, and try again in 20 minutes; or use git or a volume";
        if stored >= MOST_BYTES {
            return Err(Refusal::too_large(format!(
                "the cluster has {} MiB of uploads; {remedy}",
                stored / MIB as u64
            )));
        }
        if subjects(&self.stream().await?, subject(project.0, "*", "*")).await?.len() >= MOST_PARTS_OF_A_PROJECT {
            return Err(Refusal::too_large(format!("the project has as many uploads as it may; {remedy}")));
        }
        self.publish(project, sha256, part, data).await
    }

    /// Whatever the limits, for a part that was within them when it was first stored.
    pub async fn put(&self, project: ProjectId, sha256: &str, part: u32, data: Vec<u8>) -> Result<(), Refusal> {
        self.ensure().await?;
        self.publish(project, sha256, part, data).await
    }

    async fn publish(&self, project: ProjectId, sha256: &str, part: u32, data: Vec<u8>) -> Result<(), Refusal> {
        let sent = self.jetstream.publish(subject(project.0, sha256, part), data.into()).await.map_err(unreachable)?;
        sent.await.map(drop).map_err(|error| Sign::in_answer(&error).map_or_else(|| unreachable(error), Sign::refusal))
    }

    pub async fn read(&self, project: ProjectId, sha256: &str, part: u32) -> Result<Vec<u8>, Refusal> {
        use LastRawMessageErrorKind::{JetStream, NoMessageFound};
        match self.stream().await?.get_last_raw_message_by_subject(&subject(project.0, sha256, part)).await {
            Ok(message) => Ok(message.payload.into()),
            Err(error)
                if matches!(error.kind(), NoMessageFound)
                    || matches!(error.kind(), JetStream(own) if own.code() == 404) =>
            {
                Err(Refusal::not_found("its upload is not stored; submit it again with --upload"))
            }
            Err(error) => Err(unreachable(error)),
        }
    }

    /// Never returns.
    pub(crate) async fn keep_tidy(self, live: Arc<Live>, log: crate::log::Log) {
        loop {
            tokio::time::sleep(SPARED_FOR).await;
            // A state that lags would lack the workloads that name the newest. Until the first upload there is no stream.
            if async { live.progress.reach(log.head().await?).await }.await.is_ok() {
                self.sweep(&live.state(), wall_clock() - SPARED_FOR.as_millis() as i64).await.ok();
            }
        }
    }

    /// Removes the parts that no workload names, and that were stored before the time.
    pub async fn sweep(&self, state: &State, before: i64) -> Result<(), Refusal> {
        let stream = self.stream().await?;
        let stored = subjects(&stream, subject("*", "*", "*")).await?;
        let in_use = named(state).take_while(|_| !stored.is_empty());
        let named: BTreeSet<_> = in_use.map(|(project, upload)| subject(project.0, &upload.sha256, "")).collect();
        for own in stored.iter().filter(|own| !named.contains(own.trim_end_matches(|c: char| c.is_ascii_digit()))) {
            let message = stream.get_last_raw_message_by_subject(own).await.map_err(unreachable)?;
            if message.time.unix_timestamp() * 1000 < before {
                stream.purge().filter(own).sequence(message.sequence + 1).await.map_err(unreachable)?;
            }
        }
        Ok(())
    }
}
