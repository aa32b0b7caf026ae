//! The checks on an action that need no state. A client runs them on every document of a manifest
//! before it sends any, so that a mistake in one does not leave the file half applied.

use std::collections::BTreeMap;

use allot_bus_schemas::{Action, EntityType, Quota, Refusal, action::Kind};

use crate::{
    Amounts,
    access::{Scope, provider, roles, rules, settings::Lifetimes, subjects},
    assets,
    names::check_name,
    organization::{PoolRules, Terms, check_cluster, check_levels, check_rules},
    policies, sizes,
    within::Within,
    workloads::{check_submission, read_allowed},
};

/// Checks an action without the state. Deciding the action later repeats these checks, and adds
/// those that depend on the state.
pub fn check_form(action: &Action) -> Result<(), Refusal> {
    let Some(kind) = &action.kind else { return Ok(()) };
    sizes::check_action(kind)?;
    match kind {
        Kind::SubmitWorkload(submit) => check_submission(submit)?,
        Kind::ApplyAsset(asset) => {
            Scope::read(&asset.scope).within("scope")?;
            assets::check_form(asset)?;
        }
        Kind::ApplyPolicy(policy) => {
            Scope::read(&policy.scope).within("scope")?;
            policies::read(policy)?;
        }
        Kind::ApplyDepartment(department) => {
            check_name(&department.name)?;
            check_quotas(&department.quota)?;
            check_rules(department.scheduling_rules.as_ref(), None)?;
        }
        Kind::ApplyProject(project) => {
            check_rules(project.scheduling_rules.as_ref(), None)?;
            check_name(&project.name)?;
            check_quotas(&project.quota)?;
            read_allowed(&project.allow)?;
        }
        Kind::ApplyNodePool(pool) => {
            check_name(&pool.name)?;
            PoolRules::read(pool)?;
        }
        Kind::ApplyTopology(topology) => {
            check_name(&topology.name)?;
            check_levels(&topology.levels).within("levels")?;
        }
        Kind::ApplyCluster(cluster) => check_cluster(cluster)?,
        Kind::ApplySettings(settings) => {
            Lifetimes::read(settings)?;
        }
        Kind::ApplyUser(user) => subjects::check_form(EntityType::User, user)?,
        Kind::ApplyServiceAccount(account) => {
            subjects::check_form(EntityType::ServiceAccount, account)?;
        }
        Kind::ApplyRole(role) => {
            roles::read(role)?;
        }
        Kind::ApplyAccessRule(rule) => rules::check_form(rule)?,
        Kind::ApplyIdentityProvider(settings) => provider::check_form(settings)?,
        // The other actions are checked only when they are decided.
        _ => {}
    }
    Ok(())
}

fn check_quotas(quotas: &BTreeMap<String, Quota>) -> Result<(), Refusal> {
    for (pool, quota) in quotas {
        Terms::read(Some(quota), Amounts::ZERO).within(pool).within("quota")?;
    }
    Ok(())
}
