//! What has been launched and has not yet run.
//!
//! An event follows each launch, and is asked after. Waiting for a whole context instead would spoil a graph that is being
//! captured, and could not be given up.

use alloc::vec::Vec;

use crate::driver::{self, Event};

/// The driver would queue a thousand, and a turn lasts until all have run. This many keep a GPU busy.
const MAX_AHEAD: usize = 32;

/// Each event is with its context.
#[derive(Default)]
pub struct Launches {
    ahead: Vec<(usize, Event)>,
    spare: Vec<(usize, Event)>,
}

impl Launches {
    pub fn add(&mut self, stream: usize) {
        let context = driver::current_context();
        let spare = self
            .spare
            .iter()
            .rposition(|(own, _)| *own == context)
            .map(|place| self.spare.swap_remove(place).1);
        self.ahead.extend(
            spare
                .or_else(Event::new)
                .filter(|event| event.mark(stream))
                .map(|event| (context, event)),
        );
    }

    fn strike_off(&mut self) {
        self.spare.extend(self.ahead.extract_if(.., |(_, event)| !event.is_ahead()));
    }

    pub fn have_all_run(&mut self) -> bool {
        self.strike_off();
        self.ahead.is_empty()
    }

    pub fn have_room(&mut self) -> bool {
        if self.ahead.len() >= MAX_AHEAD {
            self.strike_off();
        }
        self.ahead.len() < MAX_AHEAD
    }

    /// Of one stream, the later ones stand for them.
    pub fn forget_older(&mut self) {
        self.ahead.drain(..self.ahead.len() / 2);
    }
}
