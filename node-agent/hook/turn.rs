//! Under time slicing: launching only in the pod's turn, and saying when all of it has run.

use core::time::Duration;

use crate::{
    driver::{self, SUCCESS, Status},
    launches::Launches,
    link, process, sys,
    terms::{self, Mode},
    wire::Message,
};

const LOOK_FOR_ROOM_EVERY: Duration = Duration::from_micros(100);

/// Earlier kernels may be waiting for the one that is held back.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Waiting,
    Open,
    Draining,
}

#[derive(Default)]
pub struct Turn {
    stage: Stage,
    number: u64,
    is_wanted: bool,
    /// Threads that have been let through, and have yet to add their launch.
    passing: u32,
    busy_at: Duration,
    launches: Launches,
}

pub fn launch(stream: usize, real: impl FnOnce() -> Status) -> Status {
    if !matches!(terms::mode(), Some(Mode::Turns { .. })) || !driver::runs_work(stream) {
        return real();
    }
    driver::Event::find_functions();
    let (mut link, mut full_since) = (link::get(), None);
    loop {
        if !link.is_connected {
            drop(link);
            return real();
        }
        let turn = &mut link.turn;
        if turn.stage != Stage::Open {
            if !core::mem::replace(&mut turn.is_wanted, true) {
                link::send(Message::WantsTurn);
            }
            (link, full_since) = (link.wait(link::PAUSE), None);
        } else if turn.launches.have_room() {
            turn.passing += 1;
            break;
        } else if sys::now() > *full_since.get_or_insert_with(sys::now) + WAIT_FOR_ROOM {
            turn.launches.forget_older();
        } else {
            link = link.wait(LOOK_FOR_ROOM_EVERY);
        }
    }
    drop(link);
    let (status, turn) = (real(), &mut link::get().turn);
    (turn.passing, turn.busy_at) = (turn.passing.saturating_sub(1), sys::now());
    if status == SUCCESS {
        turn.launches.add(stream);
    }
    status
}

/// Before a context may end, and its events with it.
pub fn forget_launches() {
    process::get().link.lock().turn.launches = Launches::default();
}

impl Turn {
    pub fn begin(&mut self, number: u64) {
        (self.stage, self.number, self.is_wanted, self.busy_at) =
            (Stage::Open, number, false, sys::now());
    }

    pub fn end(&mut self) {
        if self.stage == Stage::Open {
            self.stage = Stage::Draining;
        }
    }

    pub fn yield_if_done(&mut self, idle_after: Duration) {
        if self.stage == Stage::Waiting {
        } else if self.passing > 0 || !self.launches.have_all_run() {
            self.busy_at = sys::now();
        } else if self.stage == Stage::Draining || sys::now() > self.busy_at + idle_after {
            self.stage = Stage::Waiting;
            link::send(Message::Yields(self.number));
        }
    }

    /// Until it is to be looked at again.
    pub fn patience(&self) -> Duration {
        match self.stage {
            Stage::Waiting => link::PAUSE,
            Stage::Open => Duration::from_millis(10),
            Stage::Draining => Duration::from_millis(1),
        }
    }
}
