//! The node's background work on its disk, its memory and its pods' firewalls.

use std::{sync::Arc, time::Duration};

use allot_client::Client;
use tokio::time::sleep;

use super::Node;
use crate::files::{Store, retention::Sweeper, uploads};

const SWEEP_EVERY: Duration = Duration::from_secs(600);

impl Node {
    /// Never returns.
    pub(crate) async fn keep_up(self: Arc<Self>, client: Client) {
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
            sleep(SWEEP_EVERY.min(self.settings.keep_results_for)).await;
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
