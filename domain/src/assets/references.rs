//! The credentials, config maps and volumes that a workload's spec names.
//!
//! Each name is resolved to an id once, at submission, so an asset that is later created under the
//! same name in a narrower scope does not change the workload. The values are read each time a pod
//! starts, so a pod gets a rotated credential at its next start. An agent is given only the keys
//! that the pod uses.

use std::collections::BTreeSet;

use allot_bus_schemas::{
    ApplyAsset, Asset, CredentialType, EntityType, GANG_SECRET, PodSecrets, Reference, Refusal,
    Source, Values, WorkloadSpec, WorkloadSubmitted, credential_keys as keys,
};

use super::{IfExists, noun_text, save, volumes};
use crate::{
    ClusterId, State, Transaction,
    access::Place,
    names::check_name,
    secrets::{Vault, open_any, slot, specs_of},
    workloads::Workload,
};

/// One place at which a spec names an asset.
pub(super) struct Use<'a> {
    pub kind: EntityType,
    name: &'a str,
    /// The keys that the asset must have. If this is empty, the pod gets all of the asset's keys.
    keys: Vec<&'a str>,
    /// The spec's field, for a refusal.
    field: &'static str,
}

impl Use<'_> {
    fn needs_key(&self, key: &str) -> bool {
        self.keys.is_empty() || self.keys.contains(&key)
    }

    fn check_keys(&self, asset: &Asset) -> Result<(), Refusal> {
        let present: Vec<_> =
            asset.keys.iter().chain(asset.data.keys()).map(String::as_str).collect();
        let Some(key) = self.keys.iter().find(|key| !present.contains(key)) else { return Ok(()) };
        Err(Refusal::not_found(format!(
            "the {} {} has no key {key:?}; it has {}",
            noun_text(asset.r#type()),
            asset.name,
            present.join(", ")
        )))
    }
}

pub(super) fn uses<'a>(spec: &'a WorkloadSpec) -> Vec<Use<'a>> {
    use EntityType::{ConfigMap, Credential, Volume};
    let mut uses = Vec::new();
    let mut add = |kind, name: &'a str, keys: &[&'a str], field| {
        let keys = keys.iter().copied().filter(|key| !key.is_empty()).collect();
        uses.push(Use { kind, name, keys, field });
    };
    for variable in &spec.environment_variables {
        if let Some(secret) = &variable.secret {
            add(Credential, &secret.name, &[&secret.key], "environmentVariables");
        }
        if let Some(config_map) = &variable.config_map {
            add(ConfigMap, &config_map.name, &[&config_map.key], "environmentVariables");
        }
    }
    for secret in &spec.image_pull_secrets {
        let keys = [keys::URL, keys::USERNAME, keys::PASSWORD];
        add(Credential, &secret.name, &keys, "imagePullSecrets");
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
            Source::Secret(volume) => {
                add(Credential, &volume.secret, &[&volume.sub_path], "storage.secretVolume");
            }
            Source::ConfigMap(volume) => {
                add(ConfigMap, &volume.config_map, &[&volume.sub_path], "storage.configMapVolume");
            }
            Source::Volume(name) => add(Volume, name, &[], "storage"),
            _ => {}
        }
    }
    uses
}

/// Records in `submitted` the assets that its specs name, and creates the volumes that those specs
/// ask to have created. Each pod is then restricted to the nodes that have the file systems of its
/// volumes.
pub(crate) fn resolve_references(
    tx: &mut Transaction,
    vault: &dyn Vault,
    place: Place,
    submitted: &mut WorkloadSubmitted,
) -> Result<(), Refusal> {
    let mut references = Vec::<Reference>::new();
    let mut file_systems_by_spec = Vec::new();
    for (spec_field, spec) in specs_of(submitted) {
        create_new_volumes(tx, vault, place, spec)
            .map_err(|refusal| refusal.within("storage.pvc").within(spec_field))?;
        let mut file_systems = BTreeSet::new();
        for used in uses(spec) {
            let locate = |refusal: Refusal| refusal.within(used.field).within(spec_field);
            let asset =
                tx.state.asset_for(used.kind, place, tx.actor.id, used.name).map_err(locate)?;
            used.check_keys(asset).map_err(locate)?;
            if let Some(volume) = &asset.volume {
                file_systems.insert(volume.file_system.clone());
            }
            if references.iter().all(|reference| reference.id != asset.id) {
                references.push(Reference {
                    r#type: used.kind.into(),
                    name: used.name.into(),
                    id: asset.id,
                    volume: asset.volume.clone(),
                });
            }
        }
        file_systems_by_spec.push(file_systems);
    }
    // `specs_of` gives the specs in this same order: worker, master, leader.
    let needs = submitted.needs.get_or_insert_default();
    let pods = [&mut needs.worker, &mut needs.master, &mut needs.leader].into_iter().flatten();
    for (pod, file_systems) in pods.zip(file_systems_by_spec) {
        pod.file_systems = file_systems.into_iter().collect();
    }
    submitted.references = references;
    Ok(())
}

/// Creates a volume for each claim that is not marked `existingPvc`. A volume of that name which
/// the submitter created earlier is reused. Someone else's is refused, so that two people never
/// share files by accident.
fn create_new_volumes(
    tx: &mut Transaction,
    vault: &dyn Vault,
    place: Place,
    spec: &WorkloadSpec,
) -> Result<(), Refusal> {
    let Some(storage) = &spec.storage else { return Ok(()) };
    for claim in storage.pvc.iter().filter(|claim| !claim.existing_pvc()) {
        let name = &claim.claim_name;
        check_name(name)?;
        let mut wanted = ApplyAsset { name: name.clone(), ..ApplyAsset::default() };
        if let Some(info) = &claim.claim_info {
            wanted.storage_class.clone_from(&info.storage_class);
        }
        let old = tx.state.asset_for(EntityType::Volume, place, 0, name).ok();
        if let Some(stamp) = old.and_then(|old| tx.state.stamps.get(&old.id))
            && stamp.created_by != tx.state.name_of(tx.actor)
        {
            return Err(Refusal::conflict(format!(
                "{} has already created a volume named {name}; choose another name, or share \
                 theirs with --existing-pvc",
                stamp.created_by
            )));
        }
        // For an existing volume, this only checks that the claim does not ask for another
        // location.
        let old_volume = old.and_then(|old| old.volume.as_ref());
        let volume = volumes::choose_location(tx, ClusterId(place.cluster), &wanted, old_volume)?;
        if old_volume.is_none() {
            let asset = Asset {
                r#type: EntityType::Volume.into(),
                name: name.clone(),
                scope_id: place.id(),
                volume: Some(volume),
                ..Asset::default()
            };
            save(tx, vault, asset, &Values::default(), IfExists::Refuse)?;
        }
    }
    Ok(())
}

/// Returns what the pod with this index needs in order to start: the decrypted values of its
/// environment variables, and the current values of its credentials and config maps.
pub fn pod_secrets(
    state: &State,
    vault: &dyn Vault,
    workload: &Workload,
    index: u32,
) -> Result<PodSecrets, Refusal> {
    let mut secrets = PodSecrets::default();
    let spec = workload.spec_of(index).cloned().unwrap_or_default();
    let mut sealed_values = open_any(vault, workload.submitted.sealed.as_ref())?.values;
    for variable in spec.environment_variables.iter().filter(|variable| variable.sealed) {
        let spec_field = workload.shape().role(index).holder();
        let value = sealed_values.remove(&slot(spec_field, &variable.name));
        secrets.environment.insert(variable.name.clone(), value.unwrap_or_default());
    }
    if let Some((name, value)) = sealed_values.remove_entry(GANG_SECRET) {
        secrets.environment.insert(name, value);
    }

    let all_uses = uses(&spec);
    for reference in &workload.submitted.references {
        let uses: Vec<_> = all_uses
            .iter()
            .filter(|used| used.kind == reference.r#type() && used.name == reference.name)
            .collect();
        // A volume has no values, and the other references may belong to pods with another spec,
        // such as the master.
        if reference.volume.is_some() || uses.is_empty() {
            continue;
        }
        let values = used_values(state, vault, reference, &uses)?;
        if reference.r#type() == EntityType::ConfigMap {
            secrets.config_maps.insert(reference.name.clone(), values);
        } else {
            secrets.credentials.insert(reference.name.clone(), values);
        }
    }
    Ok(secrets)
}

/// Returns those values of a credential or a config map that `uses` need.
fn used_values(
    state: &State,
    vault: &dyn Vault,
    reference: &Reference,
    uses: &[&Use<'_>],
) -> Result<Values, Refusal> {
    let Some(asset) = state.assets.get(&reference.id) else {
        let noun = noun_text(reference.r#type());
        return Err(Refusal::not_found(format!("the {noun} {} has been deleted", reference.name)));
    };
    for used in uses {
        used.check_keys(asset)?;
    }
    let mut values = open_any(vault, asset.sealed.as_ref())?.values;
    for (key, text) in &asset.data {
        values.insert(key.clone(), text.clone().into_bytes());
    }
    values.retain(|key, _| {
        // An SSH key's known hosts are optional, so no use lists them, but git needs them if set.
        let goes_with_ssh_key =
            key == keys::KNOWN_HOSTS && asset.credential_type() == CredentialType::SshKey;
        goes_with_ssh_key || uses.iter().any(|used| used.needs_key(key))
    });
    Ok(Values { values })
}
