//! `--accept-loss`: going on with a log that has lost commits, when there is no backup that has
//! them.

use allot_bus::service::Bus;
use allot_bus_schemas::{Recovery, Refusal};
use allot_commands::ControlConfig;
use allot_event_log::{Log, SeenHead, lost_heads, snapshots::Snapshots};
use anyhow::{Context, bail};

use super::restore::open_log;
use crate::{
    output::{Cell, Output, Rows},
    status::describe_recovery,
};

/// What the folder of `allot up` knows of the log that it last ran on.
pub struct KnownLog {
    pub heads: Vec<SeenHead>,
    /// Whether the folder has ever had a log. This is known even if the services' folders are gone.
    pub had_a_log: bool,
}

#[derive(PartialEq, Eq)]
pub enum LogStart {
    Continued,
    /// The whole log was given up.
    Fresh,
}

impl KnownLog {
    /// Fails if the log lacks a head that is remembered, unless `accepts_loss`.
    pub(super) async fn check(
        mut self,
        log: &Log,
        admin_login: &str,
        accepts_loss: bool,
    ) -> anyhow::Result<LogStart> {
        let is_empty = log.head().await? == 0;
        if is_empty && self.had_a_log {
            self.heads.push(SeenHead { position: 1, ..SeenHead::default() });
        }
        // The newest head is checked first, so that the message shows the whole loss.
        self.heads.sort_unstable_by(|one, other| other.cmp(one));
        self.heads.dedup();
        for head in &self.heads {
            let Some(loss) = log.confirm_loss(*head, &Snapshots::none()).await else { continue };
            if !accepts_loss {
                bail!(loss);
            }
            let recovery = accept(log, &self.heads, admin_login).await?;
            crate::output::note(&format!("recovered at {}", describe_recovery(recovery)));
            return Ok(if is_empty { LogStart::Fresh } else { LogStart::Continued });
        }
        Ok(LogStart::Continued)
    }
}

/// Accepts the loss for a cluster whose services are running but halted.
pub(super) async fn accept_for_halted_services(
    bus: &Bus,
    config: &ControlConfig,
    output: Output,
) -> anyhow::Result<()> {
    let lost = lost_heads(&bus.internal).await?;
    if lost.is_empty() {
        bail!(Refusal::conflict(
            "no service says that the log has lost commits; start the control and projections \
             services, and see `allot status`. For the cluster of `allot up`, use `allot up \
             --accept-loss`"
        ));
    }
    let recovery = accept(&open_log(bus).await?, &lost, &config.admin_login).await?;
    output.one(&recovery, || format!("recovered at {}", describe_recovery(recovery)))
}

async fn accept(log: &Log, lost: &[SeenHead], admin_login: &str) -> anyhow::Result<Recovery> {
    log.refuse_if_half_restored().await?;
    let state = log
        .read_state(&Snapshots::none())
        .await
        .context("only the loss of a sound log's end can be accepted")?;
    Ok(allot_commands::restore::accept_loss(log, state, lost, admin_login).await?)
}

impl Rows for Recovery {
    const COLUMNS: &[&str] = &["position", "lostPosition"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![self.position.into(), self.lost_position.into()]]
    }
}
