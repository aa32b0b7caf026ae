//! People and programs that send commands, and send them again when they hear nothing.

use std::collections::BTreeMap;

use allot_bus_schemas::{Action, ErrorCode, Export, Refusal, action::Kind};
use allot_domain::Time;

use super::{
    call::{Call, new_command},
    chaos::{FAULTS_BEGIN, FAULTS_END},
    network::{Address, Envelope, Message, NEVER, Network, SECOND},
    simulation::{Process, World},
    work::{Work, probe_action, setting},
};

/// When the command that sets up the cluster is sent. The first writer leads by then.
const SETTING_AT: Time = 200;

#[derive(Default)]
pub struct Users {
    work: Work,
    /// When the next new command is sent.
    wishes_at: Time,
    /// The calls that await an answer, each with its command's id.
    calls: Vec<(String, Call)>,
    /// The id of the command that each try carried, so that an answer is checked even if nobody
    /// waits for it any more.
    commands_by_inbox: BTreeMap<u64, String>,
    /// The id of the latest command that was sent after the faults.
    probe_action: Option<String>,
    /// Whether a command that was sent after the faults has been accepted.
    pub are_served_again: bool,
}

impl Users {
    pub fn new() -> Self {
        Self { wishes_at: SETTING_AT, ..Self::default() }
    }

    /// Sends a command, and returns its id. A `RecordExport` action is added, so that the command
    /// leaves an event each time it is applied, whatever its other actions do.
    fn send(&mut self, mut actions: Vec<Action>, network: &mut Network) -> String {
        actions
            .push(Kind::RecordExport(Export { what: "a mark".into(), ..Export::default() }).into());
        let command = new_command(Address::Users, actions, network);
        let id = command.id.clone();
        self.calls
            .push((id.clone(), Call::new(Address::Users, Message::Command(command), network)));
        id
    }

    fn wish(&mut self, network: &mut Network) {
        if network.now < FAULTS_BEGIN {
            self.send(setting(network), network);
            self.wishes_at = FAULTS_BEGIN;
        } else if network.now < FAULTS_END {
            let action = self.work.next_action(network);
            self.send(vec![action], network);
            let longest = network.pick(&[10, 5 * SECOND, 5 * SECOND]);
            self.wishes_at = network.after(0..longest);
        } else if self.are_served_again {
            self.wishes_at = NEVER;
        } else {
            self.probe_action = Some(self.send(vec![probe_action()], network));
            self.wishes_at = network.now + 5 * SECOND;
        }
    }
}

impl Process for Users {
    fn due_at(&self) -> Time {
        self.calls.iter().fold(self.wishes_at, |soonest, (_, call)| soonest.min(call.due_at))
    }

    fn wake(&mut self, World { network, .. }: &mut World) {
        if network.now >= self.wishes_at {
            self.wish(network);
        }
        self.calls.retain_mut(|(id, call)| {
            if !call.keep_trying(network) {
                if network.chance(50) {
                    return false;
                }
                call.restart(network);
            }
            self.commands_by_inbox.insert(call.inbox, id.clone());
            true
        });
    }

    fn receive(&mut self, envelope: Envelope, World { network, oracle, .. }: &mut World) {
        let (Message::Reply(reply), id) =
            (&envelope.message, &self.commands_by_inbox[&envelope.inbox])
        else {
            return;
        };
        self.calls.retain_mut(|(_, call)| !call.accept_answer(&envelope, network.now));
        let is_about_the_state =
            |refusal: &Refusal| matches!(refusal.code(), ErrorCode::NotFound | ErrorCode::Conflict);
        match &reply.refusal {
            Some(refusal) if refusal.is_transient() => {}
            Some(refusal) if refusal.code() == ErrorCode::NoSpace => {
                network.note("a command was refused for lack of space")
            }
            // This refusal is not checked against the log. Like a transient one, it does not say
            // whether another try of the same command was applied.
            Some(refusal) if refusal.field == "id" => {
                network.note("a command's id was refused for its date")
            }
            Some(refusal) if !is_about_the_state(refusal) => {
                panic!("a sound command was refused: {refusal}")
            }
            refusal => {
                oracle.check_answer(id, reply, network);
                self.are_served_again |=
                    refusal.is_none() && self.probe_action.as_ref() == Some(id);
            }
        }
    }
}
