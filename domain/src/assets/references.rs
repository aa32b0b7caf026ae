//! The credentials, config maps and volumes that a spec names: found once at submission, and read when a pod starts.

use std::{collections::BTreeSet, sync::Arc};

use allot_bus_schemas::{
    ApplyAsset, Asset, CredentialType, EntityType, PERSONAL, PodSecrets, Reference, Refusal,
    Source, Values, WorkloadSpec, WorkloadSubmitted, credential_keys as keys,
};
use serde_json::Value;

use super::{apply::Saving, noun_text, save, volumes};
use crate::{
    ClusterId, State, Transaction,
    access::Place,
    names::check_name,
    secrets::{Vault, open_any, slot, specs_of},
    workloads::Workload,
};

struct Use<'a> {
    kind: EntityType,
    name: &'a str,
    /// It must have these. With none, all of it is used.
    keys: Vec<&'a str>,
    field: &'static str,
}

fn uses(spec: &WorkloadSpec) -> Vec<Use<'_>> {
    use EntityType::{ConfigMap, Credential, Volume};
    let mut all = Vec::new();
    let mut add = |kind, name, keys: &[_], field| {
        let keys = keys.iter().copied().filter(|key: &&str| !key.is_empty()).collect();
        all.push(Use { kind, name, keys, field });
    };
    for variable in &spec.environment_variables {
        for (kind, source) in [(Credential, &variable.secret), (ConfigMap, &variable.config_map)] {
            source.iter().for_each(|own| {
                add(kind, own.name.as_str(), &[own.key.as_str()], "environmentVariables")
            });
        }
    }
    for secret in &spec.image_pull_secrets {
        add(
            Credential,
            &secret.name,
            &[keys::URL, keys::USERNAME, keys::PASSWORD],
            "imagePullSecrets",
        );
    }
    for mount in spec.mounts() {
        match mount.source {
            Source::Git(git) if !git.password_secret.is_empty() => {
                let keys = if git.uses_ssh() { &[keys::PRIVATE_KEY][..] } else { &git.keys() };
                add(Credential, &git.password_secret, keys, "storage.git");
            }
            Source::S3(s3) if !s3.access_key_secret.is_empty() => {
                add(Credential, &s3.access_key_secret, &s3.keys(), "storage.s3");
            }
            Source::Secret(own) => {
                add(Credential, &own.secret, &[&own.sub_path], "storage.secretVolume")
            }
            Source::ConfigMap(own) => {
                add(ConfigMap, &own.config_map, &[&own.sub_path], "storage.configMapVolume")
            }
            Source::Volume(name) => add(Volume, name, &[], "storage"),
            _ => {}
        }
    }
    all
}

fn check_has_keys(asset: &Asset, wanted: &[&str]) -> Result<(), Refusal> {
    let has: Vec<_> = asset.keys.iter().chain(asset.data.keys()).map(String::as_str).collect();
    wanted.iter().find(|key| !has.contains(key)).map_or(Ok(()), |key| {
        let (noun, name, has) = (noun_text(asset.r#type()), &asset.name, has.join(", "));
        Err(Refusal::not_found(format!("the {noun} {name} has no key {key:?}; it has {has}")))
    })
}

/// It creates the volumes that are asked for as new, and keeps each pod to the nodes that have its volumes.
pub(crate) fn resolve_references(
    tx: &mut Transaction,
    vault: &dyn Vault,
    place: Place,
    submitted: &mut WorkloadSubmitted,
) -> Result<(), Refusal> {
    let (mut references, mut file_systems) = (Vec::<Reference>::new(), Vec::new());
    for (holder, spec) in specs_of(submitted) {
        create_new_volumes(tx, vault, place, spec)
            .map_err(|refusal| refusal.within("storage.pvc").within(holder))?;
        let mut own = BTreeSet::new();
        for Use { kind, name, keys, field } in uses(spec) {
            let asset = tx.state.asset_for(kind, place, tx.actor.id, name);
            let asset = asset.and_then(|asset| check_has_keys(asset, &keys).map(|()| asset));
            let asset = asset.map_err(|refusal| refusal.within(field).within(holder))?;
            own.extend(asset.volume.as_ref().map(|volume| volume.file_system.clone()));
            if references.iter().all(|known| known.id != asset.id) {
                references.push(Reference {
                    r#type: kind.into(),
                    name: name.into(),
                    id: asset.id,
                    volume: asset.volume.clone(),
                });
            }
        }
        file_systems.push(own);
    }
    let needs = submitted.needs.get_or_insert_default();
    for (pod, own) in [&mut needs.worker, &mut needs.master, &mut needs.leader]
        .into_iter()
        .flatten()
        .zip(file_systems)
    {
        pod.file_systems = own.into_iter().collect();
    }
    submitted.references = references;
    Ok(())
}

fn create_new_volumes(
    tx: &mut Transaction,
    vault: &dyn Vault,
    place: Place,
    spec: &WorkloadSpec,
) -> Result<(), Refusal> {
    for claim in
        spec.storage.iter().flat_map(|storage| &storage.pvc).filter(|claim| !claim.existing_pvc())
    {
        check_name(&claim.claim_name)?;
        let storage_class =
            claim.claim_info.as_ref().map(|info| info.storage_class.clone()).unwrap_or_default();
        let wanted =
            ApplyAsset { name: claim.claim_name.clone(), storage_class, ..ApplyAsset::default() };
        let old = tx.state.asset_for(EntityType::Volume, place, 0, &wanted.name).ok();
        if let Some(stamp) = old.and_then(|old| tx.state.stamps.get(&old.id))
            && stamp.created_by != tx.state.name_of(tx.actor)
        {
            return Err(Refusal::conflict(format!(
                "{} has already created a volume named {}; choose another name, or share theirs with --existing-pvc",
                stamp.created_by, wanted.name
            )));
        }
        let old = old.and_then(|old| old.volume.clone());
        let volume = Some(volumes::place(tx, ClusterId(place.cluster), &wanted, old.as_ref())?);
        if old.is_none() {
            let asset = Asset {
                r#type: EntityType::Volume.into(),
                name: wanted.name,
                scope_id: place.id(),
                volume,
                ..Asset::default()
            };
            save(tx, vault, asset, &Values::default(), Saving::Once)?;
        }
    }
    Ok(())
}

/// As they are now, so a credential that has been changed reaches the next run.
pub fn pod_secrets(
    state: &State,
    vault: &dyn Vault,
    workload: &Workload,
    index: u32,
) -> Result<PodSecrets, Refusal> {
    let (mut secrets, spec) =
        (PodSecrets::default(), workload.spec_of(index).cloned().unwrap_or_default());
    let mut own = open_any(vault, workload.submitted.sealed.as_ref())?.values;
    for variable in spec.environment_variables.iter().filter(|variable| variable.sealed) {
        let value = own.remove(&slot(workload.shape().role(index).holder(), &variable.name));
        secrets.environment.insert(variable.name.clone(), value.unwrap_or_default());
    }
    secrets.environment.extend(own.remove_entry(allot_bus_schemas::GANG_SECRET));
    let all = uses(&spec);
    for reference in
        workload.submitted.references.iter().filter(|reference| reference.volume.is_none())
    {
        let uses: Vec<_> = all
            .iter()
            .filter(|own| own.kind == reference.r#type() && own.name == reference.name)
            .collect();
        if uses.is_empty() {
            continue;
        }
        let deleted = || {
            Refusal::not_found(format!(
                "the {} {} has been deleted",
                noun_text(reference.r#type()),
                reference.name
            ))
        };
        let asset = state.assets.get(&reference.id).ok_or_else(deleted)?;
        uses.iter().try_for_each(|own| check_has_keys(asset, &own.keys))?;
        let mut values = open_any(vault, asset.sealed.as_ref())?;
        values
            .values
            .extend(asset.data.iter().map(|(key, text)| (key.clone(), text.clone().into_bytes())));
        values.values.retain(|key, _| {
            let goes_with_ssh_key =
                key == keys::KNOWN_HOSTS && asset.credential_type() == CredentialType::SshKey;
            goes_with_ssh_key
                || uses.iter().any(|own| own.keys.is_empty() || own.keys.contains(&key.as_str()))
        });
        let into = if reference.r#type() == EntityType::ConfigMap {
            &mut secrets.config_maps
        } else {
            &mut secrets.credentials
        };
        into.insert(reference.name.clone(), values);
    }
    Ok(secrets)
}

/// A default that named one would hand each submitter's own to a program that they did not choose.
pub(crate) fn check_not_personal(default: &Value) -> Result<(), Refusal> {
    let names = ["secret", "passwordSecret", "accessKeySecret"].map(|field| &default[field]);
    let listed = default.as_array().into_iter().flatten().map(|secret| &secret["name"]);
    let mut names = names.into_iter().chain([&default["secret"]["name"]]).chain(listed);
    if names.any(|name| name.as_str().is_some_and(|name| name.starts_with(PERSONAL))) {
        return Err(Refusal::invalid(
            "a policy cannot name a personal credential; name a shared one",
        ));
    }
    Ok(())
}

pub(super) fn imposer_of(state: &State, id: u64) -> Option<&Arc<Asset>> {
    state.assets.values().find(|policy| policy.imposed_asset_ids.contains(&id))
}

pub(super) fn check_imposable(source: &Asset) -> Result<(), Refusal> {
    if source
        .spec
        .as_deref()
        .into_iter()
        .flat_map(uses)
        .any(|own| own.kind == EntityType::Credential)
    {
        let name = &source.name;
        return Err(Refusal::invalid(format!(
            "the data source {name} cannot both be imposed and use a credential; do without one"
        )));
    }
    Ok(())
}

/// By its name, or else its id.
pub(crate) fn find_imposable(state: &State, place: Place, name: &str) -> Result<u64, Refusal> {
    let by_id = name.parse().ok().and_then(|id: u64| state.assets.get(&id)).filter(|asset| {
        asset.r#type() == EntityType::DataSource
            && state.place_or_account(asset.scope_id).contains(place)
    });
    let source = state
        .asset_for(EntityType::DataSource, place, 0, name)
        .or_else(|missing| by_id.ok_or(missing))?;
    check_imposable(source).map(|()| source.id)
}
