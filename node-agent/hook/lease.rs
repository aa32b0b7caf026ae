//! Time slicing, as one process sees it: kernels are launched only while the pod has a lease, which
//! is the agent's permission to use the GPU for one time slice.
//!
//! A thread that wants to launch asks the agent for the lease, and waits. When the lease expires,
//! new launches wait again, and the lease *drains* until the kernels already launched have run.
//! The process then releases it. It also does so early if it has had no work for a while.

use core::time::Duration;

use crate::{
    driver::{self, SUCCESS, Status},
    launches::Launches,
    link, process, sys,
    terms::{self, Mode},
    wire::Message,
};

/// How often a launch checks again while too many earlier ones have yet to run.
const FULL_QUEUE_POLL_INTERVAL: Duration = Duration::from_micros(100);

/// A launch waits no longer than this for earlier ones, because those may be waiting for it.
const FULL_QUEUE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    NotHeld,
    Held,
    Draining,
}

#[derive(Default)]
pub struct Lease {
    stage: Stage,
    grant_id: u64,
    is_requested: bool,
    /// How many threads have been allowed to launch, and have yet to record their launch.
    launching_threads: u32,
    /// When the process last had work on the GPU.
    busy_at: Duration,
    launches: Launches,
}

/// Waits for the lease if need be, and then calls `real` to launch on a stream.
pub fn launch(stream: usize, real: impl FnOnce() -> Status) -> Status {
    let is_time_sliced = matches!(terms::mode(), Some(Mode::TimeSlicing { .. }));
    if !is_time_sliced || !driver::runs_work(stream) {
        return real();
    }
    driver::Event::resolve_functions();
    if !await_permit() {
        return real();
    }
    let status = real();
    let lease = &mut link::lock().lease;
    lease.launching_threads = lease.launching_threads.saturating_sub(1);
    lease.busy_at = sys::now();
    if status == SUCCESS {
        lease.launches.add(stream);
    }
    status
}

/// Waits until this thread may launch under the lease, and counts it in `launching_threads`.
/// Returns false instead if the agent is not connected.
fn await_permit() -> bool {
    let mut link = link::lock();
    let mut full_since = None;
    while link.is_connected {
        let lease = &mut link.lease;
        if lease.stage != Stage::Held {
            if !lease.is_requested {
                lease.is_requested = true;
                link::send(Message::WantsLease);
            }
            link = link.wait(link::POLL_INTERVAL);
            full_since = None;
        } else if lease.launches.have_capacity() {
            lease.launching_threads += 1;
            return true;
        } else if sys::now() > *full_since.get_or_insert_with(sys::now) + FULL_QUEUE_TIMEOUT {
            lease.launches.forget_older_half();
        } else {
            link = link.wait(FULL_QUEUE_POLL_INTERVAL);
        }
    }
    false
}

/// This must be called before a context may be destroyed, because the CUDA events that track the
/// launches are destroyed with it.
pub fn forget_launches() {
    process::get().link.lock().lease.launches = Launches::default();
}

impl Lease {
    pub fn begin(&mut self, grant_id: u64) {
        self.stage = Stage::Held;
        self.grant_id = grant_id;
        self.is_requested = false;
        self.busy_at = sys::now();
    }

    pub fn expire(&mut self) {
        if self.stage == Stage::Held {
            self.stage = Stage::Draining;
        }
    }

    pub fn release_if_done(&mut self, idle_after: Duration) {
        if self.stage == Stage::NotHeld {
            return;
        }
        if self.launching_threads > 0 || !self.launches.have_all_run() {
            self.busy_at = sys::now();
        } else if self.stage == Stage::Draining || sys::now() > self.busy_at + idle_after {
            self.stage = Stage::NotHeld;
            link::send(Message::ReleasesLease(self.grant_id));
        }
    }

    /// Returns how soon [`Self::release_if_done`] should be called again. That is soonest while the
    /// lease drains, because another pod may be waiting for the GPU.
    pub fn check_interval(&self) -> Duration {
        match self.stage {
            Stage::NotHeld => link::POLL_INTERVAL,
            Stage::Held => Duration::from_millis(10),
            Stage::Draining => Duration::from_millis(1),
        }
    }
}
