//! Fetches what a pod needs from elsewhere before it can start: its files, its upload, the
//! addresses for its firewall, and its secrets.

use std::path::PathBuf;

use allot_bus_schemas::{Assignment, Finding, Framework, PodSecrets, question};
use allot_client::Client;

use super::{Node, PodFault};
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
    /// The upload's archive in the node's cache, unless it is already unpacked in the pod's files.
    pub upload: Option<PathBuf>,
}

impl Node {
    /// Fetches the supplies for a run (one attempt of a pod), and waits out an outage of the
    /// cluster if need be. `notify` is told what is holding the pod up.
    ///
    /// For a run that will not be started, this returns at once, without ever yielding.
    pub(crate) async fn gather_supplies(
        &self,
        client: &Client,
        key: RunKey,
        assignment: &Assignment,
        notify: &(dyn Fn(Finding) + Sync),
    ) -> anyhow::Result<Supplies> {
        let mut supplies = Supplies::default();
        let Some(spec) = assignment.spec.as_deref() else { return Ok(supplies) };
        if !self.should_start(key, assignment) {
            return Ok(supplies);
        }

        if let Some(files) = &assignment.files {
            let take_over = TakeOver {
                client,
                store: self.store(),
                key,
                assignment,
                files,
                move_limit_bytes: self.settings.move_limit,
                notify,
            };
            supplies.files = Some(take_over.run().await?);
        }
        if let Some(upload) = &spec.upload {
            let files = supplies.files.as_ref();
            let is_unpacked =
                files.is_some_and(|files| files.folder.part(Part::of_upload(spec)).exists());
            if !is_unpacked {
                let archive =
                    self.uploads.fetch(client, &assignment.project, key.1, upload).await?;
                supplies.upload = Some(archive);
            }
        }
        let has_additional_networks =
            assignment.needs.as_ref().is_some_and(|needs| !needs.networks.is_empty());
        if !spec.image.is_empty() || has_additional_networks {
            self.refresh_network_map(client).await?;
        }

        // Secrets come last, because copying files can take long and a credential may change
        // meanwhile.
        let is_mpi =
            assignment.gang.as_ref().is_some_and(|gang| gang.framework() == Framework::Mpi);
        if is_mpi || secrets::are_needed(spec) {
            let answer = persist(|| client.ask_all(question::Kind::PodSecrets(key.1))).await;
            if let Some(secrets) = answer.map_err(PodFault::from)?.pod_secrets {
                supplies.secrets = secrets;
            }
        }
        Ok(supplies)
    }
}
