//! The checks on a manifest's document that need no state, so that a whole file can be checked before any is sent.

use std::collections::BTreeMap;

use allot_bus_schemas::{Action, EntityType, Quota, Refusal, action::Kind};

use crate::{
    Amounts,
    access::{Scope, provider, roles, rules, settings::Lifetimes, subjects},
    assets,
    names::check_name,
    organization::{PoolRules, Terms, check_cluster, check_levels, check_rules},
    policies, sizes,
    workloads::{check_submission, read_allowed},
};

/// Deciding the action makes the same checks again, and those that depend on what exists.
pub fn check_form(action: &Action) -> Result<(), Refusal> {
    action.kind.iter().try_for_each(sizes::check_action)?;
    match &action.kind {
        Some(Kind::SubmitWorkload(submit)) => check_submission(submit),
        Some(Kind::ApplyAsset(asset)) => Scope::read(&asset.scope)
            .map_err(|refusal| refusal.within("scope"))
            .and_then(|_| assets::check_form(asset)),
        Some(Kind::ApplyPolicy(policy)) => Scope::read(&policy.scope)
            .map_err(|refusal| refusal.within("scope"))
            .and_then(|_| policies::read(policy).map(drop)),
        Some(Kind::ApplyDepartment(department)) => check_queue(&department.name, &department.quota)
            .and_then(|()| check_rules(department.scheduling_rules.as_ref(), None)),
        Some(Kind::ApplyProject(project)) => {
            check_rules(project.scheduling_rules.as_ref(), None)?;
            check_queue(&project.name, &project.quota)
                .and_then(|()| read_allowed(&project.allow).map(drop))
        }
        Some(Kind::ApplyNodePool(pool)) => {
            check_name(&pool.name).and_then(|()| PoolRules::read(pool).map(drop))
        }
        Some(Kind::ApplyTopology(topology)) => {
            check_name(&topology.name)?;
            check_levels(&topology.levels).map_err(|refusal| refusal.within("levels"))
        }
        Some(Kind::ApplyCluster(cluster)) => check_cluster(cluster),
        Some(Kind::ApplySettings(settings)) => Lifetimes::read(settings).map(drop),
        Some(Kind::ApplyUser(user)) => subjects::check_form(EntityType::User, user),
        Some(Kind::ApplyServiceAccount(account)) => {
            subjects::check_form(EntityType::ServiceAccount, account)
        }
        Some(Kind::ApplyRole(role)) => roles::read(role).map(drop),
        Some(Kind::ApplyAccessRule(rule)) => rules::check_form(rule),
        Some(Kind::ApplyIdentityProvider(settings)) => provider::check_form(settings),
        _ => Ok(()),
    }
}

fn check_queue(name: &str, quotas: &BTreeMap<String, Quota>) -> Result<(), Refusal> {
    check_name(name)?;
    quotas.iter().try_for_each(|(pool, quota)| {
        Terms::read(Some(quota), Amounts::ZERO)
            .map(drop)
            .map_err(|refusal| refusal.within(pool).within("quota"))
    })
}
