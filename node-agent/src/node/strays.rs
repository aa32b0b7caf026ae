//! Finds and stops pods whose records are gone, so that their GPUs are never given out twice.
//!
//! A run (one attempt of a pod) is normally known by its folder. A *stray* has lost its folder, and
//! is recognised in two ways. Its shim, the process that supervises it, still has the deleted lock
//! file open. And its token, which is in its processes' environment and in the names of its cgroup
//! and container, starts with a digest of the agent's folder and one of the node's login (its
//! public key). Either digest is enough, because an operator who has lost the folder or the login
//! may have replaced it.

use std::{collections::BTreeSet, path::Path, time::Duration};

use nix::sys::signal::{Signal, kill};
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep};

use super::{Identity, Node};
use crate::{
    Pods, lock,
    pods::{
        self,
        launch::{Launch, NAME_PREFIX, TOKEN_VARIABLE},
        tree,
    },
};

/// A stray's own grace period was lost with its record. This one is short enough to end before the
/// cluster marks the node as silent.
const GRACE_PERIOD: Duration = Duration::from_secs(10);

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// With 48 bits, no two agents on one machine will share a digest.
const DIGEST_BYTES: usize = 6;

impl Identity {
    fn digests(&self) -> [String; 2] {
        let folder = self.folder.as_os_str().as_encoded_bytes();
        // The self-test has no login, and must not take another agent's pods for its own.
        let login = if self.login.is_empty() { folder } else { self.login.as_bytes() };
        [folder, login].map(|bytes| hex::encode(&Sha256::digest(bytes)[..DIGEST_BYTES]))
    }

    pub(super) fn new_token(&self) -> String {
        format!("{}-{}", self.digests().join("-"), uuid::Uuid::new_v4().simple())
    }

    fn has_issued(&self, token: &str) -> bool {
        // A token may come from a pod's environment and goes into paths, so it must be harmless.
        let is_well_formed = token.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        is_well_formed && token.split('-').zip(self.digests()).any(|(part, digest)| part == digest)
    }
}

impl Node {
    /// This must be called at start, after the runs that have records have been adopted.
    pub(super) async fn stop_strays(&self) {
        let engine = lock(&self.machine).engine.clone();
        let mut launches = Vec::new();
        for token in self.stray_tokens() {
            let mut launch = Launch { token, engine: engine.clone(), ..Launch::default() };
            if let Ok(cgroups) = &self.cgroups {
                launch.cgroup = Some(cgroups.named(&launch.name()));
            }
            launches.push(launch);
        }
        let records = Pods::runs_in(&self.identity.folder);
        if !launches.is_empty() || !tree::shims_without_record(&records).is_empty() {
            let folder = records.display();
            tracing::warn!("pods are running that {folder} has no record of; stopping them");
            stop(&records, &launches, GRACE_PERIOD).await;
        }
    }

    fn stray_tokens(&self) -> BTreeSet<String> {
        let mut tokens: BTreeSet<_> = tree::values_in_environments(TOKEN_VARIABLE);
        if let Ok(cgroups) = &self.cgroups {
            for name in cgroups.names() {
                if let Some(token) = name.strip_prefix(NAME_PREFIX) {
                    tokens.insert(token.to_owned());
                }
            }
        }
        tokens.retain(|token| self.identity.has_issued(token));
        for run in lock(&self.runs).values() {
            tokens.remove(&run.launch.token);
        }
        tokens
    }
}

/// Stops every process of these launches, and of any shim whose deleted folder was in `records`.
/// This returns once none of them is left.
pub(super) async fn stop(records: &Path, launches: &[Launch], grace_period: Duration) {
    let shims = tree::shims_without_record(records);
    let marks: Vec<_> = launches.iter().map(Launch::mark).collect();
    let remaining = || tree::marked_or_beneath(&marks, &tree::shims_without_record(records));

    // A shim passes the signal on to the processes beneath it, and none should get it twice.
    for pid in remaining() {
        if !shims.iter().any(|shim| tree::is_beneath(pid, *shim)) {
            kill(pid, Signal::SIGTERM).ok();
        }
    }
    for shim in shims {
        kill(shim, Signal::SIGTERM).ok();
    }

    let kill_at = Instant::now() + grace_period;
    loop {
        let pids = remaining();
        if pids.is_empty() {
            break;
        }
        if Instant::now() >= kill_at {
            for pid in pids {
                kill(pid, Signal::SIGKILL).ok();
            }
        }
        sleep(EXIT_POLL_INTERVAL).await;
    }
    // A run whose record was unreadable from the start has no token by which to name anything.
    for launch in launches.iter().filter(|launch| !launch.token.is_empty()) {
        if let Err(error) = pods::release_unrecorded(launch).await {
            tracing::warn!("cannot clean up after {}: {error:#}", launch.name());
        }
    }
}
