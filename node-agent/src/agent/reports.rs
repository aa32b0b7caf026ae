//! When the agent reports its inventory and its pods, and in which order.
//!
//! One command is in flight at a time. If the inventory is due, it goes first, and the pod reports
//! that were due at that moment follow it. The cluster thus hears of a GPU's fault before it hears
//! of a pod that the fault has ended, and does not count that end as the pod's own failure.
//!
//! A command that is refused, or whose outcome is unknown, is never sent again as it was. After a
//! pause, whatever is still unacknowledged goes into a new command.

use std::mem;

use allot_bus_schemas::{Inventory, PodReport, Refusal, action};
use fastrand::Rng;

use super::retry::{Pause, is_retryable};
use crate::reconcile::Reconciler;

/// This is well within the number of actions that one command may have.
pub(super) const MAX_REPORTS_PER_COMMAND: usize = 200;

/// How long a pod's report waits for others, so that they can share a commit. The end of a pod
/// never waits, because it frees capacity for other work.
pub(super) const BATCH_DELAY_MS: u64 = 20;

enum InFlight {
    Inventory,
    Pods(Vec<PodReport>),
}

pub(super) struct Reporter {
    inventory: Inventory,
    is_inventory_due: bool,
    is_registered: bool,
    in_flight: Option<InFlight>,
    /// The pod reports that were due when the inventory was last sent. They go next.
    after_inventory: Vec<PodReport>,
    /// When the pod reports that are waiting for others must be sent.
    batch_deadline_ms: Option<u64>,
    pause: Pause,
}

impl Reporter {
    pub fn new(inventory: Inventory) -> Self {
        Self {
            inventory,
            is_inventory_due: true,
            is_registered: false,
            in_flight: None,
            after_inventory: Vec::new(),
            batch_deadline_ms: None,
            pause: Pause::default(),
        }
    }

    /// Whether the cluster has accepted an inventory from this agent.
    pub fn is_registered(&self) -> bool {
        self.is_registered
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_none() && self.wake_at_ms().is_none()
    }

    pub fn wake_at_ms(&self) -> Option<u64> {
        // Sending a command clears the deadline, so it is never set during a pause.
        self.pause.ends_at_ms().or(self.batch_deadline_ms)
    }

    pub fn set_inventory(&mut self, inventory: Inventory) {
        self.inventory = inventory;
        self.is_inventory_due = true;
    }

    /// Returns the actions of the command to send now, if there is one.
    pub fn poll(&mut self, now_ms: u64, reconciler: &mut Reconciler) -> Option<Vec<action::Kind>> {
        let is_paused = self.pause.poll(now_ms);
        if is_paused || self.in_flight.is_some() {
            return None;
        }
        if !self.after_inventory.is_empty() {
            let reports = mem::take(&mut self.after_inventory);
            return Some(self.send_pods(reports));
        }

        if reconciler.invalidate_reports_if_revised() {
            self.is_inventory_due = true;
        }
        let reports: Vec<_> = reconciler.due_reports().take(MAX_REPORTS_PER_COMMAND).collect();
        let deadline_ms = self.batch_deadline_ms.take().unwrap_or(now_ms + BATCH_DELAY_MS);
        if self.is_inventory_due {
            self.after_inventory = reports;
            return Some(self.send_inventory());
        }
        if reports.is_empty() {
            return None;
        }
        let has_end = reports.iter().any(|report| report.end.is_some());
        if !has_end && now_ms < deadline_ms {
            self.batch_deadline_ms = Some(deadline_ms);
            return None;
        }
        Some(self.send_pods(reports))
    }

    pub fn accepted(&mut self, reconciler: &mut Reconciler) {
        match self.in_flight.take() {
            Some(InFlight::Inventory) => self.is_registered = true,
            Some(InFlight::Pods(reports)) => {
                for report in &reports {
                    reconciler.acknowledge(report);
                }
            }
            None => {}
        }
    }

    /// Returns the refusal as an error if it means that the node can never register.
    pub fn refused(
        &mut self,
        now_ms: u64,
        refusal: Refusal,
        jitter: &mut Rng,
    ) -> Result<(), Refusal> {
        match self.in_flight.take() {
            Some(InFlight::Inventory) => {
                if is_retryable(&refusal) {
                    self.is_inventory_due = true;
                    self.after_inventory.clear();
                } else if !self.is_registered {
                    return Err(refusal);
                }
                // An inventory that is refused for good is dropped, so that the pods' reports are
                // not held back behind it.
                tracing::warn!("the agent cannot report its node: {refusal}");
            }
            Some(InFlight::Pods(_)) => tracing::warn!("the agent cannot report: {refusal}"),
            None => return Ok(()),
        }
        self.pause.start(now_ms, jitter);
        Ok(())
    }

    fn send_inventory(&mut self) -> Vec<action::Kind> {
        self.is_inventory_due = false;
        self.in_flight = Some(InFlight::Inventory);
        vec![action::Kind::ReportNode(self.inventory.clone())]
    }

    fn send_pods(&mut self, reports: Vec<PodReport>) -> Vec<action::Kind> {
        let actions = reports.iter().cloned().map(action::Kind::ReportPod).collect();
        self.in_flight = Some(InFlight::Pods(reports));
        actions
    }
}
