//! The one place where commands and queries are allowed or forbidden.

use allot_bus_schemas::{ActorType, ErrorCode, Refusal, action, question};

use super::Sender;
use crate::{State, Time, UserId};

#[derive(Clone, Copy)]
enum Permission {
    Administer,
    /// The action itself reaches only the sender's own node.
    ActAsNode,
    ActAsControl,
}

pub fn authenticate(state: &State, login: &str, now: Time) -> Result<Sender, Refusal> {
    let current = state.logins.get(login).filter(|login| login.expires_at.is_none_or(|end| now < end));
    current.and_then(|login| Some(Sender { actor: login.actor?, expires_at: login.expires_at })).ok_or_else(|| {
        Refusal::new(
            ErrorCode::Unauthenticated,
            "this login has expired, was revoked or belongs to another cluster; get new credentials",
        )
    })
}

pub fn authorize_action(state: &State, sender: Sender, action: &action::Kind) -> Result<(), Refusal> {
    use action::Kind;
    let permission = match action {
        Kind::ApplyCluster(_)
        | Kind::ApplyDepartment(_)
        | Kind::DeleteDepartment(_)
        | Kind::ApplyProject(_)
        | Kind::DeleteProject(_)
        | Kind::UpdateQuota(_)
        | Kind::ApplyNodePool(_)
        | Kind::DeleteNodePool(_)
        | Kind::ApplyTopology(_)
        | Kind::DeleteTopology(_)
        | Kind::EnrollNode(_)
        | Kind::DeleteNode(_)
        | Kind::CordonNode(_)
        | Kind::UncordonNode(_)
        | Kind::DrainNode(_)
        | Kind::LabelNode(_)
        | Kind::TaintNode(_)
        | Kind::SubmitWorkload(_)
        | Kind::SuspendWorkload(_)
        | Kind::ResumeWorkload(_)
        | Kind::DeleteWorkload(_)
        | Kind::CreateLogin(_) => Permission::Administer,
        Kind::ReportNode(_) | Kind::ReportPod(_) => Permission::ActAsNode,
        Kind::MarkNode(_) | Kind::Expire(_) => Permission::ActAsControl,
    };
    require(state, sender, permission, action.word())
}

/// Pass the current state, even for a question about the past.
pub fn authorize_question(state: &State, sender: Sender, question: &question::Kind) -> Result<(), Refusal> {
    use question::Kind;
    let permission = match question {
        Kind::List(_)
        | Kind::Status(_)
        | Kind::History(_)
        | Kind::Replay(_)
        | Kind::Diff(_)
        | Kind::DryRun(_)
        | Kind::ReadOutput(_) => Permission::Administer,
        Kind::Assignments(_) => Permission::ActAsNode,
    };
    require(state, sender, permission, question.word())
}

fn require(state: &State, sender: Sender, permission: Permission, attempt: &str) -> Result<(), Refusal> {
    let kind = sender.actor.r#type();
    let (allowed, who) = match permission {
        Permission::Administer => {
            let user = state.users.get(&UserId(sender.actor.id));
            (kind == ActorType::User && user.is_some_and(|user| user.administrator), "an administrator")
        }
        Permission::ActAsNode => (kind == ActorType::Node, "a node's agent"),
        Permission::ActAsControl => (kind == ActorType::Control, "the control service"),
    };
    if allowed {
        return Ok(());
    }
    Err(Refusal::new(ErrorCode::Forbidden, format!("`{attempt}` is only for {who}, and this login is not")))
}
