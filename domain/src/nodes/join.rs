//! Join tokens, with which a node's agent enrolls itself.

use allot_bus_schemas::{
    ActionResult, ActorType, CreateJoinToken, EntityType, Id, JoinToken, Login, NodeLabelled,
    Outcome, Refusal, SignInMethod, change::Kind, units::format_time,
};

use super::{configure::MAX_LABELS, enroll::add_node};
use crate::{
    ClusterId, SubjectId, Transaction,
    access::{
        Grants, Noun, Permission, Place, Sender, Verb, keys::check_secret_hash, sign_in::Denial,
    },
    names::{check_count, check_label, check_node_name, check_seconds, id_in},
    outcome::result,
};

const MAX_MS: i64 = 30 * 24 * 3_600_000;
const MAX_TOKENS: usize = 1_000;

pub(crate) fn create_token(
    tx: &mut Transaction,
    cluster: ClusterId,
    create: &CreateJoinToken,
) -> Result<ActionResult, Refusal> {
    check_secret_hash(&create.hash)?;
    check_count(tx.state.access.join_tokens.len() + 1, MAX_TOKENS, "join tokens")?;
    check_count(create.labels.len(), MAX_LABELS, "labels on one node")?;
    create.labels.iter().try_for_each(|(key, value)| check_label(key, value))?;
    let token = JoinToken {
        id: tx.state.next_id(),
        cluster_id: cluster.0,
        hash: create.hash.clone(),
        expires_at: tx.time + check_seconds(create.valid_for_seconds, MAX_MS)?,
        uses: create.uses.max(1),
        labels: create.labels.clone(),
        creator_id: tx.actor.id,
    };
    let nodes =
        if token.uses == 1 { "one node".to_owned() } else { format!("{} nodes", token.uses) };
    let notes = vec![format!("{nodes} may join with it, until {}", format_time(token.expires_at))];
    let result = ActionResult {
        notes,
        ..result("JoinToken", &token.id.to_string(), token.id, Outcome::Created)
    };
    tx.emit(Kind::JoinTokenCreated(token))?;
    Ok(result)
}

pub(crate) fn delete_token(
    tx: &mut Transaction,
    cluster: ClusterId,
    name: &str,
) -> Result<ActionResult, Refusal> {
    let own =
        |id| tx.state.access.join_tokens.get(&id).filter(|token| token.cluster_id == cluster.0);
    let id = id_in(EntityType::JoinToken, name, own)?.id;
    tx.emit(Kind::JoinTokenDeleted(Id { id }))?;
    Ok(result("JoinToken", name, id, Outcome::Deleted))
}

/// For when their maker's access ends. Returns a note if there were any.
pub(crate) fn delete_tokens_of(
    tx: &mut Transaction,
    maker: u64,
) -> Result<Option<String>, Refusal> {
    let tokens = tx.state.access.join_tokens.values();
    let ids: Vec<_> =
        tokens.filter(|token| token.creator_id == maker).map(|token| token.id).collect();
    ids.iter().try_for_each(|id| tx.emit(Kind::JoinTokenDeleted(Id { id: *id })))?;
    Ok((!ids.is_empty())
        .then(|| format!("join tokens that they made, and that are deleted: {}", ids.len())))
}

pub(crate) fn join(
    tx: &mut Transaction,
    login: Login,
    hash: &str,
    name: &str,
) -> Result<(), Box<Denial>> {
    let (state, method) = (tx.state.clone(), SignInMethod::JoinToken);
    let token = state
        .access
        .join_tokens
        .values()
        .find(|token| token.hash == hash && tx.time < token.expires_at);
    let token = token.ok_or_else(|| {
        Denial::wrong(method, None, "no such join token, or it is used up or expired")
    })?;
    let creator = state
        .access
        .members
        .get(&SubjectId(token.creator_id))
        .filter(|member| !member.subject.disabled);
    let grants =
        creator.map(|member| Grants::of_holders(&state, member.actor(), member.holders(true)));
    if !grants.is_some_and(|grants| {
        grants.allows(Permission(Noun::Nodes, Verb::Join), Place::of_cluster(token.cluster_id))
    }) {
        return Err(Denial::telling(
            method,
            None,
            "the join token's maker may no longer join nodes; get another token",
        ));
    }
    check_node_name(name)?;
    if state.names.get(EntityType::Node, token.cluster_id, name).is_some() {
        let reason = format!(
            "there is a node {name} already; give another --name, or `allot node delete {name}` first"
        );
        return Err(Box::new(Denial {
            refusal: Refusal::conflict(&reason),
            ..*Denial::telling(method, None, &reason)
        }));
    }
    Ok(admit(tx, token, Login { method: method.into(), expires_at: None, ..login }, name)?)
}

fn admit(tx: &mut Transaction, token: &JoinToken, login: Login, name: &str) -> Result<(), Refusal> {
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
