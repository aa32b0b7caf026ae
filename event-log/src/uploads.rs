//! Uploaded folders, in which workloads start.
//!
//! An upload is stored in parts, in a stream beside the log, for as long as a workload uses it.

use std::{collections::BTreeSet, time::Duration};

use allot_bus::{full_disk::Sign, service::Bus};
use allot_bus_schemas::{
    Refusal, Upload,
    limits::{MIB, UPLOAD_PART_BYTES},
};
use allot_domain::{ProjectId, State};
use async_nats::jetstream::{
    self,
    stream::{Config, LastRawMessageErrorKind, Stream},
};
use futures_util::TryStreamExt;
use sha2::{Digest, Sha256};

const STREAM: &str = "ALLOT_UPLOADS";

/// All uploads together may take this much. They share the bus's store with the log, so they are
/// also limited to half of that store.
const MAX_BYTES: u64 = 8 << 30;

/// A project's limit counts parts, so a small upload counts for more than its size.
const MAX_PARTS_OF_A_PROJECT: usize = 2_048;

/// An unused upload is kept this long, because its workload may be about to be submitted.
pub const UNUSED_GRACE_PERIOD: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Uploads {
    jetstream: jetstream::Context,
    replicas: usize,
    max_bytes: u64,
}

fn subject(project: impl ToString, sha256: &str, part: impl ToString) -> String {
    format!("allot.upload.{}.{sha256}.{}", project.to_string(), part.to_string())
}

fn unreachable(error: impl std::fmt::Display) -> Refusal {
    Refusal::unavailable(format!(
        "the uploads cannot be reached ({error}); check the bus and its disk, and try again"
    ))
}

async fn subjects(stream: &Stream<()>, filter: String) -> Result<Vec<String>, Refusal> {
    let all = stream.info_with_subjects(filter).await.map_err(unreachable)?;
    all.map_ok(|(subject, _)| subject).try_collect().await.map_err(unreachable)
}

/// Lists the uploads that workloads use. An upload appears once for each spec that names it.
pub fn named(state: &State) -> impl Iterator<Item = (ProjectId, &Upload)> {
    state.workloads.values().flat_map(|workload| {
        let submitted = &workload.submitted;
        let specs = [&submitted.spec, &submitted.master_spec, &submitted.leader_spec];
        let uploads = specs.into_iter().flatten().filter_map(|spec| spec.upload.as_ref());
        uploads.map(|upload| (workload.project(), upload))
    })
}

impl Uploads {
    pub fn new(bus: &Bus) -> Self {
        Self {
            jetstream: jetstream::new(bus.internal.clone()),
            replicas: bus.replicas,
            max_bytes: MAX_BYTES,
        }
    }

    /// Lowers the limit on uploads to suit a bus whose store has this size.
    pub fn within(self, max_store_bytes: Option<u64>) -> Self {
        Self {
            max_bytes: max_store_bytes.map_or(MAX_BYTES, |bytes| MAX_BYTES.min(bytes / 2)),
            ..self
        }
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
        Ok(self
            .jetstream
            .get_or_create_stream(wanted)
            .await
            .map_err(unreachable)?
            .cached_info()
            .state
            .bytes)
    }

    /// Stores a part, unless it can be shown not to belong to the upload with this digest.
    ///
    /// Only the whole upload has a digest. So the last part is checked together with those before
    /// it, and no part may replace a different part of a complete upload.
    pub async fn store(
        &self,
        project: ProjectId,
        sha256: &str,
        part: u32,
        data: Vec<u8>,
    ) -> Result<(), Refusal> {
        let stored_bytes = self.ensure().await?;
        let old = self.find(project, sha256, part).await?;
        if old.as_ref() == Some(&data) {
            // Storing the part again renews its time, so that `sweep` keeps it, and takes no more
            // space.
            return self.publish(project, sha256, part, data).await;
        }
        let is_wrong = if data.len() < UPLOAD_PART_BYTES {
            !self.completes(project, sha256, part, &data).await?
        } else {
            old.is_some() && self.is_whole(project, sha256).await?
        };
        if is_wrong {
            return Err(Refusal::invalid(
                "the upload does not match its digest; send all its parts again, in order",
            ));
        }
        self.check_room(project, stored_bytes).await?;
        self.publish(project, sha256, part, data).await
    }

    /// Refuses a new part if the project already holds as much space as is still free. So one
    /// project can take at most half of what the others have left.
    async fn check_room(&self, project: ProjectId, stored_bytes: u64) -> Result<(), Refusal> {
        let remedy = "delete finished workloads that have uploads, and try again in 20 minutes; \
                      or use git or a volume";
        let free_parts = self.max_bytes.saturating_sub(stored_bytes) / UPLOAD_PART_BYTES as u64;
        let held_parts = subjects(&self.stream().await?, subject(project.0, "*", "*")).await?.len();
        if held_parts >= MAX_PARTS_OF_A_PROJECT {
            return Err(Refusal::too_large(format!(
                "the project has as many uploads as it may; {remedy}"
            )));
        }
        if held_parts as u64 >= free_parts {
            let stored_mib = stored_bytes / MIB as u64;
            return Err(Refusal::too_large(format!(
                "the cluster has {stored_mib} MiB of uploads, and keeps the room that is left for \
                 other projects; {remedy}"
            )));
        }
        Ok(())
    }

    async fn completes(
        &self,
        project: ProjectId,
        sha256: &str,
        part: u32,
        data: &[u8],
    ) -> Result<bool, Refusal> {
        let mut hasher = Sha256::new();
        for earlier in 0..part {
            let Some(earlier) = self.find(project, sha256, earlier).await? else {
                return Ok(false);
            };
            hasher.update(earlier);
        }
        Ok(hex::encode(hasher.chain_update(data).finalize()) == sha256)
    }

    async fn is_whole(&self, project: ProjectId, sha256: &str) -> Result<bool, Refusal> {
        let mut hasher = Sha256::new();
        let mut part = 0;
        while let Some(data) = self.find(project, sha256, part).await? {
            hasher.update(data);
            if hex::encode(hasher.clone().finalize()) == sha256 {
                return Ok(true);
            }
            part += 1;
        }
        Ok(false)
    }

    /// Stores a part from a backup. It skips the limits, which the part met when it was first
    /// stored.
    pub async fn put(
        &self,
        project: ProjectId,
        sha256: &str,
        part: u32,
        data: Vec<u8>,
    ) -> Result<(), Refusal> {
        self.ensure().await?;
        self.publish(project, sha256, part, data).await
    }

    async fn publish(
        &self,
        project: ProjectId,
        sha256: &str,
        part: u32,
        data: Vec<u8>,
    ) -> Result<(), Refusal> {
        let sent = self
            .jetstream
            .publish(subject(project.0, sha256, part), data.into())
            .await
            .map_err(unreachable)?;
        sent.await.map(drop).map_err(|error| {
            Sign::in_answer(&error).map_or_else(|| unreachable(error), Sign::refusal)
        })
    }

    pub async fn read(
        &self,
        project: ProjectId,
        sha256: &str,
        part: u32,
    ) -> Result<Vec<u8>, Refusal> {
        let data = self.find(project, sha256, part).await?;
        data.ok_or_else(|| {
            Refusal::not_found("its upload is not stored; submit it again with --upload")
        })
    }

    async fn find(
        &self,
        project: ProjectId,
        sha256: &str,
        part: u32,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        use LastRawMessageErrorKind::{JetStream, NoMessageFound};
        match self
            .stream()
            .await?
            .get_last_raw_message_by_subject(&subject(project.0, sha256, part))
            .await
        {
            Ok(message) => Ok(Some(message.payload.into())),
            Err(error)
                if matches!(error.kind(), NoMessageFound)
                    || matches!(error.kind(), JetStream(cause) if cause.code() == 404) =>
            {
                Ok(None)
            }
            Err(error) => Err(unreachable(error)),
        }
    }

    /// Removes the parts that no workload names, and that were stored earlier than `before`, in
    /// Unix milliseconds.
    pub async fn sweep(&self, state: &State, before: i64) -> Result<(), Refusal> {
        let stream = self.stream().await?;
        let stored = subjects(&stream, subject("*", "*", "*")).await?;
        if stored.is_empty() {
            return Ok(());
        }
        let prefixes_in_use: BTreeSet<_> =
            named(state).map(|(project, upload)| subject(project.0, &upload.sha256, "")).collect();
        for part in &stored {
            if prefixes_in_use.contains(part.trim_end_matches(|c: char| c.is_ascii_digit())) {
                continue;
            }
            let message =
                stream.get_last_raw_message_by_subject(part).await.map_err(unreachable)?;
            if message.time.unix_timestamp() * 1000 < before {
                // The bound on the sequence spares a copy that has been stored again meanwhile.
                let purge = stream.purge().filter(part).sequence(message.sequence + 1);
                purge.await.map_err(unreachable)?;
            }
        }
        Ok(())
    }
}
