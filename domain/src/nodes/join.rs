//! Join tokens, with which a node's agent enrolls itself.
//!
//! An operator creates a token, of which only the hash is stored. An agent presents the token with
//! a new key, and gets a node. The key becomes the node's login on the bus, and does not expire.
//! The token is deleted when its uses run out, when it expires, or when its creator loses access.
//! The creator's permission is checked again at each use, so a token never allows more than its
//! creator could do at that moment.

use allot_bus_schemas::{
    ActionResult, ActorType, CreateJoinToken, EntityType, Id, JoinToken, Login, NodeLabelled,
    Outcome, Refusal, SignInMethod, change::Kind, units::format_time,
};

use super::{configure::MAX_LABELS, enroll::add_node};
use crate::{
    ClusterId, State, SubjectId, Transaction,
    access::{
        Grants, Noun, Permission, Place, Sender, Verb, keys::check_secret_hash, sign_in::Denial,
    },
    names::{check_count, check_label, check_node_name, check_seconds, id_in},
    outcome::result,
};

const MAX_LIFETIME_MS: i64 = 30 * 24 * 3_600_000;
const MAX_TOKENS: usize = 1_000;

pub(crate) fn create_token(
    tx: &mut Transaction,
    cluster: ClusterId,
    create: &CreateJoinToken,
) -> Result<ActionResult, Refusal> {
    check_secret_hash(&create.hash)?;
    check_count(tx.state.access.join_tokens.len() + 1, MAX_TOKENS, "join tokens")?;
    check_count(create.labels.len(), MAX_LABELS, "labels on one node")?;
    for (key, value) in &create.labels {
        check_label(key, value)?;
    }
    let token = JoinToken {
        id: tx.state.next_id(),
        cluster_id: cluster.0,
        hash: create.hash.clone(),
        expires_at: tx.time
            + check_seconds("validForSeconds", create.valid_for_seconds, MAX_LIFETIME_MS)?,
        uses: create.uses.max(1),
        labels: create.labels.clone(),
        creator_id: tx.actor.id,
    };
    let nodes =
        if token.uses == 1 { "one node".to_owned() } else { format!("{} nodes", token.uses) };
    let mut result = result("JoinToken", &token.id.to_string(), token.id, Outcome::Created);
    result.notes.push(format!("{nodes} may join with it, until {}", format_time(token.expires_at)));
    tx.emit(Kind::JoinTokenCreated(token))?;
    Ok(result)
}

/// Deletes a join token. A token's name is its id.
pub(crate) fn delete_token(
    tx: &mut Transaction,
    cluster: ClusterId,
    name: &str,
) -> Result<ActionResult, Refusal> {
    let token_in_cluster =
        |id| tx.state.access.join_tokens.get(&id).filter(|token| token.cluster_id == cluster.0);
    let id = id_in(EntityType::JoinToken, name, token_in_cluster)?.id;
    tx.emit(Kind::JoinTokenDeleted(Id { id }))?;
    Ok(result("JoinToken", name, id, Outcome::Deleted))
}

/// Deletes the tokens of a creator who is losing access. Returns a note if there were any.
pub(crate) fn delete_tokens_of(
    tx: &mut Transaction,
    creator_id: u64,
) -> Result<Option<String>, Refusal> {
    let tokens = tx.state.access.join_tokens.values();
    let ids: Vec<_> =
        tokens.filter(|token| token.creator_id == creator_id).map(|token| token.id).collect();
    if ids.is_empty() {
        return Ok(None);
    }
    for &id in &ids {
        tx.emit(Kind::JoinTokenDeleted(Id { id }))?;
    }
    Ok(Some(format!("join tokens that they made are deleted: {}", ids.len())))
}

/// Creates the node `name` and its login, if `hash` is the hash of a valid join token.
pub(crate) fn join(
    tx: &mut Transaction,
    login: Login,
    hash: &str,
    name: &str,
) -> Result<(), Box<Denial>> {
    let method = SignInMethod::JoinToken;
    let mut tokens = tx.state.access.join_tokens.values();
    let found = tokens.find(|token| token.hash == hash && tx.time < token.expires_at);
    let Some(token) = found.cloned() else {
        return Err(Denial::wrong_credentials(
            method,
            None,
            "no such join token, or it is used up or expired",
        ));
    };
    if !creator_may_join_nodes(&tx.state, &token) {
        let reason = "the join token's maker may no longer join nodes; get another token";
        return Err(Denial::with_reason(method, None, reason));
    }
    check_node_name(name)?;
    if tx.state.names.get(EntityType::Node, token.cluster_id, name).is_some() {
        let reason = format!(
            "there is a node {name} already; give another --name, or `allot node delete {name}` \
             first"
        );
        let mut denial = Denial::with_reason(method, None, &reason);
        denial.refusal = Refusal::conflict(&reason);
        return Err(denial);
    }
    admit(tx, &token, Login { method: method.into(), expires_at: None, ..login }, name)?;
    Ok(())
}

fn creator_may_join_nodes(state: &State, token: &JoinToken) -> bool {
    let Some(creator) = state.access.members.get(&SubjectId(token.creator_id)) else {
        return false;
    };
    let grants = Grants::of_holders(state, creator.actor(), creator.holders(true));
    !creator.subject.disabled
        && grants.allows(Permission(Noun::Nodes, Verb::Join), Place::of_cluster(token.cluster_id))
}

fn admit(tx: &mut Transaction, token: &JoinToken, login: Login, name: &str) -> Result<(), Refusal> {
    // The history shows the new node as the actor. It gets the next id.
    tx.actor = Sender::new(ActorType::Node, tx.state.next_id()).actor;
    let node_id = add_node(tx, ClusterId(token.cluster_id), name)?;
    tx.emit(Kind::LoginCreated(Login { actor: Some(tx.actor), ..login }))?;
    if !token.labels.is_empty() {
        tx.emit(Kind::NodeLabelled(NodeLabelled { node_id, labels: token.labels.clone() }))?;
    }
    tx.emit(Kind::JoinTokenUsed(Id { id: token.id }))?;
    if token.uses == 1 {
        tx.emit(Kind::JoinTokenDeleted(Id { id: token.id }))?;
    }
    Ok(())
}
