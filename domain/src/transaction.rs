//! Events in the making. Each is applied as it is emitted, so the next decision sees it.

use allot_bus_schemas::{Actor, ActorType, Event, Origin, change::Kind};

use crate::{Corrupt, State, Time, Touched};

pub struct Transaction {
    pub state: State,
    pub time: Time,
    pub actor: Actor,
    pub command_id: String,
    pub origin: Option<Origin>,
    pub trace_parent: String,
    pub events: Vec<Event>,
    pub touched: Touched,
}

impl Transaction {
    pub fn new(state: State, time: Time, actor: Actor) -> Self {
        Self {
            state,
            time,
            actor,
            command_id: String::new(),
            origin: None,
            trace_parent: String::new(),
            events: Vec::new(),
            touched: Touched::default(),
        }
    }

    /// For the control service or the scheduler, which have no id.
    pub fn by(actor: ActorType, state: State, time: Time) -> Self {
        Self::new(state, time, Actor { r#type: actor.into(), id: 0 })
    }

    pub fn emit(&mut self, kind: Kind) -> Result<(), Corrupt> {
        // A service that has yet to be upgraded would stop at it. These two are what give the log its version.
        let (needed, current) = (kind.since_log_version(), self.state.log_version);
        if needed > current && !matches!(kind, Kind::LogStarted(_) | Kind::LogVersionRaised(_)) {
            return Err(Corrupt::TooNew { kind: kind.word(), needed, current });
        }
        let event = Event {
            id: self.state.last_event_id + 1,
            command_id: self.command_id.clone(),
            actor: Some(self.actor),
            origin: self.origin.clone().map(Box::new),
            trace_parent: self.trace_parent.clone(),
            change: Some(kind.into()),
        };
        self.state.apply(&event, self.time, &mut self.touched)?;
        self.events.push(event);
        Ok(())
    }
}
