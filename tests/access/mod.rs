//! The rules of access, tested by deciding commands on a state in memory, without a bus.

mod escalation;
mod grid;
mod grid_cases;
mod privileges;
mod subjects;

use allot_bus_schemas::{ActionResult, ActorType, Command, Refusal};
use allot_domain::{
    Context, State, Transaction,
    access::{Sender, authenticate},
    begin_log, decide,
};
use serde_json::{Value, json};

/// This has the form of an Argon2 hash, but is the hash of no password.
const PASSWORD_HASH: &str = "$argon2id$v=19$m=19456,t=2,p=1$salt$hash";

fn secret_hash() -> String {
    "0".repeat(64)
}

/// Returns a fake login. A login is the NATS public key that identifies a sender. Each letter gives
/// a different one.
fn login(letter: char) -> String {
    format!("U{}", letter.to_string().repeat(55))
}

/// An account's state, to which a test sends commands. Its clock stays at 0.
#[derive(Clone)]
pub struct Account {
    pub state: State,
}

impl Account {
    /// Creates an account with the user `admin`, the project `p` in the department `d`, the project
    /// `q` in the department `e`, and a second cluster, `west`.
    pub fn new() -> Self {
        let mut tx = Transaction::by(ActorType::Control, State::default(), 0);
        begin_log(&mut tx, &login('A')).unwrap();
        let mut account = Self { state: tx.state };
        account.set_up(json!([
            {"applyCluster": {"name": "west"}},
            {"applyDepartment": {"name": "d"}},
            {"applyDepartment": {"name": "e"}},
            {"applyProject": {"name": "p", "department": "d"}},
            {"applyProject": {"name": "q", "department": "e"}},
        ]));
        account
    }

    /// Returns the user or service account of this name as a sender. Only `admin` has a login.
    pub fn sender(&self, name: &str) -> Sender {
        if name == "admin" {
            return authenticate(&self.state, &login('A'), 0).unwrap();
        }
        let member = self.state.access.members.values().find(|member| *member.name == *name);
        Sender { trace_parent: None, actor: member.unwrap().actor(), login: None }
    }

    fn send_as(&mut self, sender: Sender, actions: Value) -> Result<Vec<ActionResult>, Refusal> {
        let actions = if actions.is_array() { actions } else { json!([actions]) };
        let command: Command = serde_json::from_value(json!({"actions": actions})).unwrap();
        // `unsealed` leaves secrets unencrypted, which is safe because this state is never stored.
        let decision = decide(&self.state, &command, Context::unsealed(0, sender))?;
        self.state = decision.transaction.state;
        Ok(decision.results)
    }

    /// Sends one action, or an array of them, as one command from the named sender. The state
    /// changes only if the command is accepted.
    pub fn send(&mut self, name: &str, actions: Value) -> Result<Vec<ActionResult>, Refusal> {
        self.send_as(self.sender(name), actions)
    }

    /// Sends actions that must succeed, as `admin`. Returns the id of the last action's object.
    #[track_caller]
    pub fn set_up(&mut self, actions: Value) -> u64 {
        self.send("admin", actions).unwrap().pop().unwrap().id
    }

    /// Creates a user who has this role in this scope. Returns the id of the access rule.
    #[track_caller]
    pub fn add_user(&mut self, name: &str, role: &str, scope: &str) -> u64 {
        self.set_up(json!([{"applyUser": {"name": name}}, rule(name, role, scope)]))
    }
}

/// Returns the action that gives a user a role in a scope.
fn rule(user: &str, role: &str, scope: &str) -> Value {
    json!({"applyAccessRule": {"user": user, "role": role, "scope": scope}})
}
