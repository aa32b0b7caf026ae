//! The rules of access, tried on the state alone.

mod escalation;
mod grid;
mod privileges;
mod subjects;

use allot_bus_schemas::{ActionResult, ActorType, Command, Refusal};
use allot_domain::{
    Context, State, Transaction,
    access::{Sender, authenticate},
    begin_log, decide,
};
use serde_json::{Value, json};

const PASSWORD_HASH: &str = "$argon2id$v=19$m=19456,t=2,p=1$salt$hash";

fn secret_hash() -> String {
    "0".repeat(64)
}

/// Shaped like a public key.
fn login(letter: char) -> String {
    format!("U{}", letter.to_string().repeat(55))
}

/// Projects `p` in department `d` and `q` in `e`, and a second cluster, `west`.
#[derive(Clone)]
pub struct Account(pub State);

impl Account {
    pub fn new() -> Self {
        let mut tx = Transaction::by(ActorType::Control, State::default(), 0);
        begin_log(&mut tx, &login('A')).unwrap();
        let mut account = Self(tx.state);
        account.set_up(json!([
            {"applyCluster": {"name": "west"}},
            {"applyDepartment": {"name": "d"}},
            {"applyDepartment": {"name": "e"}},
            {"applyProject": {"name": "p", "department": "d"}},
            {"applyProject": {"name": "q", "department": "e"}},
        ]));
        account
    }

    pub fn sender(&self, name: &str) -> Sender {
        match name {
            "admin" => authenticate(&self.0, &login('A'), 0).unwrap(),
            name => Sender {
                trace_parent: None,
                actor: self
                    .0
                    .access
                    .members
                    .values()
                    .find(|own| *own.name == *name)
                    .unwrap()
                    .actor(),
                login: None,
            },
        }
    }

    fn send_as(&mut self, sender: Sender, actions: Value) -> Result<Vec<ActionResult>, Refusal> {
        let actions = if actions.is_array() { actions } else { json!([actions]) };
        let command: Command = serde_json::from_value(json!({"actions": actions})).unwrap();
        let decision = decide(&self.0, &command, Context::unsealed(0, sender))?;
        self.0 = decision.transaction.state;
        Ok(decision.results)
    }

    pub fn send(&mut self, name: &str, actions: Value) -> Result<Vec<ActionResult>, Refusal> {
        self.send_as(self.sender(name), actions)
    }

    /// Returns the id of what the last action was about.
    #[track_caller]
    pub fn set_up(&mut self, actions: Value) -> u64 {
        self.send("admin", actions).unwrap().pop().unwrap().id
    }

    /// Returns the rule's id.
    #[track_caller]
    pub fn add_user(&mut self, name: &str, role: &str, scope: &str) -> u64 {
        self.set_up(json!([{"applyUser": {"name": name}}, rule(name, role, scope)]))
    }
}

fn rule(user: &str, role: &str, scope: &str) -> Value {
    json!({"applyAccessRule": {"user": user, "role": role, "scope": scope}})
}
