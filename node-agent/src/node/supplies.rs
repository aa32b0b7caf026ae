//! What a pod needs from elsewhere before it can start: its secrets, its files and its upload.

use std::path::PathBuf;

use allot_bus_schemas::{Assignment, Finding, Framework, PodSecrets, question};
use allot_client::Client;

use super::{Node, PodsOwnFault};
use crate::{
    agent::persist,
    files::{
        Part,
        take_over::{ReadyFiles, TakeOver},
    },
    pods::secrets,
    reconcile::RunKey,
};

#[derive(Default)]
pub struct Supplies {
    pub secrets: PodSecrets,
    pub files: Option<ReadyFiles>,
    /// The archive in the node's cache, unless the pod's files have it unpacked already.
    pub upload: Option<PathBuf>,
}

impl Node {
    /// It waits out an outage of the cluster. `notify` is told what holds the pod up.
    pub(crate) async fn gather_supplies(
        &self,
        client: &Client,
        key: RunKey,
        assignment: &Assignment,
        notify: &(dyn Fn(Finding) + Sync),
    ) -> anyhow::Result<Supplies> {
        let mut supplies = Supplies::default();
        let Some(spec) = assignment.spec.as_deref().filter(|_| self.should_start(key, assignment))
        else {
            return Ok(supplies);
        };
        if let Some(files) = &assignment.files {
            let move_limit_bytes = self.settings.move_limit;
            let take_over = TakeOver {
                client,
                store: self.store(),
                key,
                assignment,
                files,
                move_limit_bytes,
                notify,
            };
            supplies.files = Some(take_over.run().await?);
        }
        let is_unpacked = || {
            supplies
                .files
                .as_ref()
                .is_some_and(|files| files.folder.part(Part::of_upload(spec)).exists())
        };
        if let Some(upload) = spec.upload.as_ref().filter(|_| !is_unpacked()) {
            supplies.upload =
                Some(self.uploads.fetch(client, &assignment.project, key.1, upload).await?);
        }
        let has_further_networks =
            assignment.needs.as_ref().is_some_and(|needs| !needs.networks.is_empty());
        if !spec.image.is_empty() || has_further_networks {
            self.refresh_network_map(client).await?;
        }
        // These come last, since copying files can take long and a credential may change meanwhile.
        let is_mpi =
            assignment.gang.as_ref().is_some_and(|gang| gang.framework() == Framework::Mpi);
        if is_mpi || secrets::are_needed(spec) {
            let answer = persist(|| client.ask_all(question::Kind::PodSecrets(key.1))).await;
            supplies.secrets = answer.map_err(PodsOwnFault::from)?.pod_secrets.unwrap_or_default();
        }
        Ok(supplies)
    }
}
