//! Who a login is, and what they may do.

mod authorize;
mod logins;

use allot_bus_schemas::{Actor, ActorType, change::Kind};
pub use authorize::{authenticate, authorize_action, authorize_question};
pub(crate) use logins::{check_new_login, create_login, end_login, expire_logins};

use crate::{NodeId, State, Time, UserId};

/// Whoever sent a request, once the state has vouched for their login.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sender {
    pub actor: Actor,
    /// When their login ends.
    pub expires_at: Option<Time>,
}

impl Sender {
    pub const CONTROL: Self = Self::new(ActorType::Control, 0);

    pub const fn new(kind: ActorType, id: u64) -> Self {
        Self { actor: Actor { r#type: kind as i32, id }, expires_at: None }
    }

    pub fn node(self) -> Option<NodeId> {
        (self.actor.r#type() == ActorType::Node).then_some(NodeId(self.actor.id))
    }
}

pub(crate) fn apply(state: &mut State, kind: &Kind) {
    match kind {
        Kind::LogStarted(started) => state.incarnation = started.incarnation,
        // The last writer may have recorded only part of a large eviction, which must then be planned again.
        Kind::WriterElected(_) => state.inputs += 1,
        Kind::UserCreated(user) => {
            state.last_id = state.last_id.max(user.id);
            state.users.insert(UserId(user.id), user.clone());
        }
        Kind::LoginCreated(login) => {
            let node = login.actor.and_then(|actor| Sender { actor, expires_at: None }.node());
            if let Some(node) = node.and_then(|id| state.nodes.get_mut(&id)) {
                std::sync::Arc::make_mut(node).login = login.login.as_str().into();
            }
            state.logins.insert(login.login.clone(), login.clone());
        }
        Kind::LoginEnded(ended) => drop(state.logins.remove(&ended.login)),
        // The rest are for the audit trail alone.
        _ => {}
    }
}
