//! What a backup holds, and which keys must be kept with it.

use std::collections::BTreeMap;

use allot_bus_schemas::units::format_time;
use allot_domain::{State, list_first_names, secrets};
use allot_event_log::backup::uploads::Census;
use serde::Serialize;

use crate::output::{self, Cell, Output, Rows};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub position: u64,
    commit_hash: String,
    /// The last commit's position and hash, in the form that `--head` takes.
    head: String,
    /// The time of the last commit.
    time: String,
    log_version: u32,
    commits_copied: u64,
    uploads: u64,
    absent_uploads: Vec<String>,
    /// How many spans of usage history the backup has. A span is a minute, an hour or a day.
    usage_spans: u64,
    pub sealing_keys: Vec<SealingKey>,
    /// Descriptions of the keys that must be kept with the backup.
    keep_too: Vec<String>,
}

/// A key for which secrets in the log are sealed (encrypted).
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SealingKey {
    pub public_key: String,
    /// How many of the secrets in use this key decrypts.
    pub secrets: u64,
}

impl Summary {
    pub fn of(state: &State, uploads: &Census, usage_spans: u64, commits_copied: u64) -> Self {
        let mut counts = BTreeMap::from([(&*state.access.sealing_key, 0)]);
        for (.., sealed) in secrets::live(state) {
            *counts.entry(&sealed.recipient).or_default() += 1;
        }
        let sealing = counts.iter().map(|(key, count)| {
            format!(
                "the sealing key {key} (control.json), without which secrets cannot be opened \
                 ({count} in use)"
            )
        });
        let others = [
            "the bus's keys (its configuration, and the services' files), without which those \
             must all be made anew",
            "the key of the user `admin` (admin.json), without which you need --restore-admin",
        ];
        let position = state.head.position;
        let commit_hash = hex::encode(state.head.hash);
        Self {
            position,
            head: format!("{position}:{commit_hash}"),
            commit_hash,
            time: format_time(state.head.time),
            log_version: state.log_version,
            commits_copied,
            uploads: uploads.present,
            absent_uploads: uploads.absent.iter().cloned().collect(),
            usage_spans,
            keep_too: sealing.chain(others.map(String::from)).collect(),
            sealing_keys: counts
                .iter()
                .map(|(key, count)| SealingKey { public_key: (*key).into(), secrets: *count })
                .collect(),
        }
    }

    pub fn warn(&self) {
        if let Some(names) = list_first_names(self.absent_uploads.iter()) {
            output::note(&format!(
                "the backup lacks the uploads {names}; submit the workloads that name them again"
            ));
        }
    }

    pub fn print(&self, output: Output) -> anyhow::Result<()> {
        self.warn();
        output.one(self, || {
            let labels = [
                "Head",
                "Time",
                "Log version",
                "Commits copied",
                "Uploads",
                "Absent uploads",
                "Usage spans",
            ];
            let keys: String = self
                .keep_too
                .iter()
                .map(|key| format!("\n  - {}", output::printable(key)))
                .collect();
            format!(
                "{}\n\nThe hash chain is sound. A backup holds no key, so keep these too, in \
                 another place:{keys}\n\
                 With `allot up`, all of them are in cluster.json.",
                output::facts(labels.into_iter().zip(self.rows().into_iter().flatten()))
            )
        })
    }
}

impl Rows for Summary {
    const COLUMNS: &[&str] =
        &["head", "time", "logVersion", "commitsCopied", "uploads", "absentUploads", "usageSpans"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            (&self.head).into(),
            (&self.time).into(),
            self.log_version.into(),
            self.commits_copied.into(),
            self.uploads.into(),
            self.absent_uploads.join(" ").into(),
            self.usage_spans.into(),
        ]]
    }
}
