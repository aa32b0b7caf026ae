//! The node's background work on its disk, its memory and its pods' firewalls.

use std::{sync::Arc, time::Duration};

use allot_client::Client;
use tokio::time::sleep;

use super::Node;
use crate::files::{Store, retention::Sweeper, uploads};

/// How often expired results are deleted. If `--keep-results-for` is shorter, that is the interval
/// instead.
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);

impl Node {
    /// Runs for as long as the agent does.
    pub(crate) async fn run_upkeep(self: Arc<Self>, client: Client) {
        tokio::join!(
            self.keep_sweeping(&client),
            self.guard_disk(&client),
            self.keep_oom_order(),
            self.keep_firewalls_current(&client)
        );
    }

    async fn keep_sweeping(&self, client: &Client) {
        loop {
            if let Some(pods) = &self.pods {
                pods.retry_detachments().await;
            }
            self.uploads.forget_unused(uploads::KEPT_UNUSED);
            if let Err(error) = self.sweeper(client).sweep().await {
                tracing::warn!("cannot delete old results: {error:#}");
            }
            sleep(SWEEP_INTERVAL.min(self.settings.keep_results_for)).await;
        }
    }

    pub(super) fn sweeper<'a>(&self, client: &'a Client) -> Sweeper<'a> {
        Sweeper { client, store: self.store(), keep_for: self.settings.keep_results_for }
    }

    pub(crate) fn store(&self) -> Store {
        let classes = self.storage_classes.by_file_system();
        Store { home: self.identity.folder.clone(), classes, renaming: self.renaming.clone() }
    }
}
