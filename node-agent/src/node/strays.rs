//! Finding and stopping pods whose records are gone, so that their GPUs are never given out twice.
//!
//! A run is normally known by its folder. Without that, it is recognised in two ways. Its shim still has the deleted
//! lock file open. And its token, which is in its processes' environment and in the names of its cgroup and container,
//! starts with a digest of the agent's folder and one of the node's login. Either digest is enough, since an operator
//! who has lost one may have replaced the other.

use std::{collections::BTreeSet, path::Path, time::Duration};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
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

/// A stray's own grace period was lost with its record. This one ends before the cluster takes the node to be silent.
const GRACE: Duration = Duration::from_secs(10);

const POLL: Duration = Duration::from_millis(50);

/// 48 bits, so that no two agents on one machine will share a digest.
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

    /// A token may come from a pod's environment, and goes into paths, so only the form that is issued is accepted.
    fn has_issued(&self, token: &str) -> bool {
        let is_plain = token.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        is_plain && token.split('-').zip(self.digests()).any(|(part, digest)| part == digest)
    }
}

impl Node {
    /// Call it at start, once the runs that have records are known.
    pub(super) async fn stop_strays(&self) {
        let engine = lock(&self.machine).engine.clone();
        let cgroups = self.cgroups.as_ref().ok();
        let cgroup_names = cgroups.map(|cgroups| cgroups.names()).unwrap_or_default();
        let mut tokens: BTreeSet<_> = tree::values_in_environments(TOKEN_VARIABLE);
        tokens.extend(
            cgroup_names
                .iter()
                .filter_map(|name| name.strip_prefix(NAME_PREFIX))
                .map(str::to_owned),
        );
        tokens.retain(|token| self.identity.has_issued(token));
        for run in lock(&self.runs).values() {
            tokens.remove(&run.launch.token);
        }
        let launch_of = |token| {
            let mut launch = Launch { token, engine: engine.clone(), ..Launch::default() };
            launch.cgroup = cgroups.map(|cgroups| cgroups.named(&launch.name()));
            launch
        };
        let launches: Vec<_> = tokens.into_iter().map(launch_of).collect();
        let runs = Pods::runs_in(&self.identity.folder);
        if !launches.is_empty() || !tree::shims_without_record(&runs).is_empty() {
            tracing::warn!(
                "pods are running that {} has no record of; stopping them",
                runs.display()
            );
            stop(&runs, &launches, GRACE).await;
        }
    }
}

/// Returns once no process of these launches, or of a shim whose folder was in `records`, is left.
pub(super) async fn stop(records: &Path, launches: &[Launch], grace: Duration) {
    let shims = tree::shims_without_record(records);
    let remaining = || -> Vec<Pid> {
        let marks: Vec<_> = launches.iter().map(Launch::mark).collect();
        tree::marked_or_beneath(&marks, &tree::shims_without_record(records))
    };
    // A shim passes the signal on, and no process should get it twice.
    let unattended = remaining()
        .into_iter()
        .filter(|pid| !shims.iter().any(|shim| tree::is_beneath(*pid, *shim)));
    for pid in unattended.chain(shims.iter().copied()) {
        kill(pid, Signal::SIGTERM).ok();
    }
    let kill_at = Instant::now() + grace;
    loop {
        let remaining = remaining();
        if remaining.is_empty() {
            break;
        }
        if Instant::now() >= kill_at {
            for pid in remaining {
                kill(pid, Signal::SIGKILL).ok();
            }
        }
        sleep(POLL).await;
    }
    // A run whose record was unreadable from the start has no token by which to name anything.
    for launch in launches.iter().filter(|launch| !launch.token.is_empty()) {
        if let Err(error) = pods::release_unrecorded(launch).await {
            tracing::warn!("cannot clean up after {}: {error:#}", launch.name());
        }
    }
}
