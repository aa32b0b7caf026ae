//! `--accept-loss`: continuing with a log that has lost commits, when no backup has them.
//!
//! Each service remembers the newest commit that it has seen, which is called its head. A log that
//! lacks a remembered head has lost commits.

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

/// What the data folder of `allot up` remembers about the log from the cluster's last run.
pub struct KnownLog {
    pub heads: Vec<SeenHead>,
    /// Whether the cluster has ever had a log. This is known even if the services' folders are
    /// gone.
    pub had_a_log: bool,
}

#[derive(PartialEq, Eq)]
pub enum LogStart {
    Continued,
    /// The whole log was lost, and the cluster starts with a new one.
    Fresh,
}

impl KnownLog {
    /// Checks that the log has every remembered head. If one is missing, this fails, or with
    /// `accepts_loss` records the loss and continues.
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

/// Accepts the loss for a cluster whose services are running, but have halted because the log has
/// lost commits.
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
