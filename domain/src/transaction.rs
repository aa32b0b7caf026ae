//! A transaction: the events that one decision produces, before they are committed.
//!
//! Each event is applied to the transaction's own copy of the state as it is emitted, so later
//! steps of the decision see it. To abandon a decision, drop its transaction.

use allot_bus_schemas::{Actor, ActorType, Event, Origin, change::Kind};

use crate::{Corrupt, State, Time, Touched, organization::QuotaCache};

pub struct Transaction {
    /// The state with all of `events` applied.
    pub state: State,
    pub time: Time,
    pub actor: Actor,
    pub command_id: String,
    pub origin: Option<Origin>,
    pub trace_parent: String,
    pub events: Vec<Event>,
    /// What the events have changed.
    pub touched: Touched,
    pub quota_cache: QuotaCache,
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
            quota_cache: QuotaCache::default(),
        }
    }

    /// Starts a transaction for the control service or the scheduler, which have no actor id.
    pub fn by(actor: ActorType, state: State, time: Time) -> Self {
        Self::new(state, time, Actor { r#type: actor.into(), id: 0 })
    }

    pub fn emit(&mut self, kind: Kind) -> Result<(), Corrupt> {
        // An event that is newer than the log's version would stop any service that has not been
        // upgraded yet. The two events that set the version are exempt.
        let needed = kind.since_log_version();
        let current = self.state.log_version;
        let sets_version = matches!(kind, Kind::LogStarted(_) | Kind::LogVersionRaised(_));
        if needed > current && !sets_version {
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
