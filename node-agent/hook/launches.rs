//! Tracks the kernels that have been launched and have not yet run.
//!
//! An event is recorded after each launch, and is then polled. Synchronizing the whole context
//! instead would spoil a graph that is being captured, and could not be abandoned.

use alloc::vec::Vec;

use crate::driver::{self, Event};

/// The driver would queue a thousand launches, and the pod's time slice on the GPU cannot end until
/// all have run. This many are enough to keep a GPU busy.
const MAX_PENDING: usize = 32;

/// An event, which can be used only in the context that it was created in.
struct Marker {
    context: usize,
    event: Event,
}

#[derive(Default)]
pub struct Launches {
    /// One marker for each launch that may not have run, oldest first.
    pending: Vec<Marker>,
    reusable: Vec<Marker>,
}

impl Launches {
    /// Records that a launch has just been queued on this stream.
    pub fn add(&mut self, stream: usize) {
        let context = driver::current_context();
        let event = match self.reusable.iter().rposition(|marker| marker.context == context) {
            Some(index) => Some(self.reusable.swap_remove(index).event),
            None => Event::new(),
        };
        if let Some(event) = event
            && event.record(stream)
        {
            self.pending.push(Marker { context, event });
        }
    }

    fn remove_finished(&mut self) {
        self.reusable.extend(self.pending.extract_if(.., |marker| !marker.event.is_pending()));
    }

    pub fn have_all_run(&mut self) -> bool {
        self.remove_finished();
        self.pending.is_empty()
    }

    pub fn have_capacity(&mut self) -> bool {
        if self.pending.len() >= MAX_PENDING {
            self.remove_finished();
        }
        self.pending.len() < MAX_PENDING
    }

    /// Frees capacity by no longer tracking the older half of the pending launches. Within one
    /// stream nothing is lost, because the later launches run only after the forgotten ones.
    pub fn forget_older_half(&mut self) {
        self.pending.drain(..self.pending.len() / 2);
    }
}
