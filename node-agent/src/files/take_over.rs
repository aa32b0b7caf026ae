//! Getting a pod's files ready for a new attempt: finding them, fetching them from another node, or
//! starting afresh.

use std::{
    fs::DirBuilder,
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use allot_bus_schemas::{
    Assignment, Chunk, Finding, Open, PodFiles, Refusal, codes, question,
    units::{format_bytes, format_duration},
};
use allot_client::{
    Client,
    tunnel::{Stream, read_message, write_message},
};
use anyhow::Context;
use tokio::{
    io::AsyncWriteExt,
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};

use super::{
    FilesFolder, Store,
    folder::Attempts,
    store::INCOMING,
    worker::{self, Job, Task},
};
use crate::{machine::disk::Space, pods::remove_tree, reconcile::RunKey};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The other node only has to create one file before it answers.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ReadyFiles {
    pub folder: FilesFolder,
    /// Why the folder does not have the files of the previous attempt. Empty if it has them, or if
    /// there were none.
    pub fresh_start: String,
}

pub struct TakeOver<'a> {
    pub client: &'a Client,
    pub store: Store,
    pub key: RunKey,
    pub assignment: &'a Assignment,
    pub files: &'a PodFiles,
    /// Files that are larger than this in total are not fetched from another node.
    pub move_limit_bytes: u64,
    /// Shows users what holds the pod up.
    pub notify: &'a (dyn Fn(Finding) + Sync),
}

enum Fetched {
    Complete,
    /// The files cannot be had, for this reason.
    Unavailable(String),
}

enum FetchError {
    /// The other node may yet answer.
    Unreachable(Refusal),
    /// Trying again would not help, for this reason.
    Impossible(String),
    /// This node is at fault, so the pod should queue again rather than lose its files.
    Local(anyhow::Error),
}

impl From<Refusal> for FetchError {
    fn from(refusal: Refusal) -> Self {
        if refusal.is_transient() {
            Self::Unreachable(refusal)
        } else {
            Self::Impossible(refusal.message)
        }
    }
}

impl From<io::Error> for FetchError {
    fn from(error: io::Error) -> Self {
        Self::Local(error.into())
    }
}

impl TakeOver<'_> {
    pub async fn run(&self) -> anyhow::Result<ReadyFiles> {
        let key = self.key;
        let Some(previous) = self.files.previous else {
            let create = move |store: &Store, files: &PodFiles| {
                store.create(&store.root_on(&files.file_system)?, &files.folder, key)
            };
            return Ok(ReadyFiles {
                folder: self.in_store(create).await?,
                fresh_start: String::new(),
            });
        };
        let previous_key = (previous.placed_at, previous.run.unwrap_or_default());
        let previous_attempt = previous_key.1.attempt;

        let find = move |store: &Store, files: &PodFiles| {
            let Some(folder) = store.find(&files.folder, previous_key)? else { return Ok(None) };
            let first = folder.attempts().map_or(previous_attempt, |attempts| attempts.first);
            store.put_in_use(&folder, &files.folder, Attempts::new(first, key)).map(Some)
        };
        if let Some(folder) = self.in_store(find).await? {
            return Ok(ReadyFiles { folder, fresh_start: String::new() });
        }

        let root = self.in_store(|store, files| store.root_on(&files.file_system)).await?;
        let incoming = root.join(&self.files.folder).with_added_extension(INCOMING);
        let (first, fresh_start) = match self.fetch_with_retries(&incoming).await? {
            Fetched::Complete => (previous_attempt, String::new()),
            Fetched::Unavailable(reason) => {
                create_empty(&incoming).await?;
                let attempt = key.1.attempt;
                let message = format!(
                    "attempt {attempt} starts afresh, without the files of attempt \
                     {previous_attempt}: {reason}"
                );
                (attempt, message)
            }
        };
        let put_in_use = move |store: &Store, files: &PodFiles| {
            store.put_in_use(&FilesFolder::at(incoming), &files.folder, Attempts::new(first, key))
        };
        Ok(ReadyFiles { folder: self.in_store(put_in_use).await?, fresh_start })
    }

    /// Runs `work` off the agent's thread, since shared storage can hang.
    async fn in_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store, &PodFiles) -> io::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let store = self.store.clone();
        let files = self.files.clone();
        spawn_blocking(move || work(&store, &files))
            .await?
            .context("cannot prepare the folder for its files")
    }

    /// Fetches the files from the previous attempt's node. An error means that this node is at
    /// fault.
    async fn fetch_with_retries(&self, incoming: &Path) -> anyhow::Result<Fetched> {
        let node = &self.files.previous_node;
        if *node == self.assignment.node {
            return Ok(Fetched::Unavailable(format!("{node} no longer has them")));
        }
        let wait = Duration::from_secs(self.files.wait_seconds.into());
        let wait_text = format_duration(i64::from(self.files.wait_seconds) * 1000);
        let mut first_failure = None;
        (self.notify)(Finding::new(
            codes::COPYING_FILES,
            format!("copying its files from {node}"),
            "",
        ));
        loop {
            let refusal = match self.fetch(incoming).await {
                Ok(()) => return Ok(Fetched::Complete),
                Err(FetchError::Impossible(reason)) => return Ok(Fetched::Unavailable(reason)),
                Err(FetchError::Local(error)) => {
                    remove_tree(incoming).await;
                    return Err(error.context(format!("cannot store its files from {node}")));
                }
                Err(FetchError::Unreachable(refusal)) => refusal,
            };
            tracing::warn!(
                "cannot fetch the files of {} from {node}: {refusal}",
                self.assignment.workload
            );
            // An outage of the control plane says nothing about the other node, so it does not
            // count as waiting.
            if self.client.ask_all(question::Kind::Retention(Default::default())).await.is_err() {
                first_failure = None;
            } else if first_failure.get_or_insert_with(Instant::now).elapsed() >= wait {
                return Ok(Fetched::Unavailable(format!(
                    "they are on {node}, which has not answered for {wait_text}"
                )));
            }
            let message = format!(
                "waiting up to {wait_text} for {node}, which has its files and does not answer"
            );
            (self.notify)(Finding::new(codes::COPYING_FILES, message, ""));
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn fetch(&self, incoming: &Path) -> Result<(), FetchError> {
        let node = &self.files.previous_node;
        create_empty(incoming).await?;
        let free_bytes = Space::of(incoming).map_or(u64::MAX, Space::spare_bytes);
        let limit_bytes = self.move_limit_bytes.min(free_bytes);
        let limit_name =
            if limit_bytes == free_bytes { "the free space of" } else { "the --move-limit of" };

        let tunnel = self.client.ask_for_tunnel(question::Kind::FetchFiles(self.key.1)).await?;
        let mut stream = tunnel
            .open(&Open { limit_bytes, ..Open::default() })
            .await
            .map_err(FetchError::Unreachable)?;
        let mut receiver = Job::new(incoming, Task::Receive).spawn(Stdio::piped())?;
        let mut input =
            receiver.stdin.take().ok_or_else(|| io::Error::other("the worker has no input"))?;
        let mut errors = Vec::new();
        let sent = loop {
            let Ok(Some(chunk)) = read_message::<Chunk>(&mut stream).await else {
                break Err(FetchError::Unreachable(tunnel.failure()));
            };
            errors.extend(chunk.errors);
            // If the worker has gone, its own error says why.
            if input.write_all(&chunk.data).await.is_err() || chunk.exit_code == Some(0) {
                break Ok(());
            }
            if chunk.exit_code.is_some() {
                let errors = String::from_utf8_lossy(&errors);
                let errors = errors.trim();
                let here = &self.assignment.node;
                let reason = match chunk.exit_code {
                    Some(worker::TOO_LARGE) => {
                        format!(
                            "they take {errors} on {node}, and {limit_name} {here} is {}",
                            format_bytes(limit_bytes)
                        )
                    }
                    _ => format!("{node} cannot send them: {errors}"),
                };
                break Err(FetchError::Impossible(reason));
            }
        };
        // The worker reads until its input is closed.
        drop(input);
        let received = worker::finish(receiver).await;
        sent?;
        received.map_err(FetchError::Local)?;
        FilesFolder::at(incoming)
            .check_layout()
            .map_err(|error| FetchError::Impossible(error.to_string()))?;
        // Without the confirmation, the other node only keeps its copy for longer.
        timeout(CONFIRMATION_TIMEOUT, confirm(&mut stream)).await.ok();
        Ok(())
    }
}

/// Tells the other node that its files have arrived, and waits until it has recorded that.
async fn confirm(stream: &mut Stream) -> io::Result<()> {
    write_message(stream, &Chunk { input_ended: true, ..Chunk::default() }).await?;
    read_message::<Chunk>(stream).await?;
    Ok(())
}

async fn create_empty(path: &Path) -> io::Result<()> {
    remove_tree(path).await;
    let path = PathBuf::from(path);
    spawn_blocking(move || DirBuilder::new().mode(0o700).create(path)).await?
}
