//! Whom a pod runs as, and what of its node it may reach. Submitting must not be a way to own the node.

use std::collections::BTreeSet;

use allot_bus_schemas::{
    Actor, ErrorCode, PosixUser, Refusal, SeccompProfile, Source, UidGidSource, WorkloadSpec,
    WorkloadSubmitted,
    posix::{FIXED_PORTS, assigned_id},
    privileges::{self, covers},
};

use super::container::groups_of;
use crate::{ClusterId, ProjectId, State, SubjectId, names::check_count};

const MAX_ALLOWED: usize = 256;

const SAFE: [&str; 2] = ["IPC_LOCK", "NET_BIND_SERVICE"];

/// Root in any container has these. With shared storage, they would open other people's files.
const SAFE_WITHOUT_SHARED_STORAGE: [&str; 10] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];

/// The ids under which someone's work runs in a project. Ids that they lack are assigned, and the project's group is always
/// among their groups.
pub fn posix_user_in(state: &State, project: ProjectId, actor: Actor) -> PosixUser {
    let profile = state
        .access
        .members
        .get(&SubjectId(actor.id))
        .map(|member| member.profile())
        .unwrap_or_default();
    let project_gid = assigned_id(project.0);
    let gid = profile.gid.unwrap_or(project_gid);
    let mut groups = profile.supplemental_groups;
    if gid != project_gid && !groups.contains(&project_gid) {
        groups.push(project_gid);
    }
    PosixUser { uid: Some(profile.uid.unwrap_or(assigned_id(actor.id))), gid: Some(gid), groups }
}

/// In order, and in the spelling that is stored.
pub(crate) fn read_allowed(stated: &[String]) -> Result<Vec<String>, Refusal> {
    check_count(stated.len(), MAX_ALLOWED, "privileges")?;
    let all: Result<BTreeSet<_>, _> = stated.iter().map(|text| privileges::read(text)).collect();
    Ok(all.map_err(|refusal| refusal.within("allow"))?.into_iter().collect())
}

/// `own` is the user that the workload was given when it was submitted.
pub(super) fn user_of(spec: &WorkloadSpec, own: &PosixUser) -> PosixUser {
    let security = spec.security.clone().unwrap_or_default();
    let on_the_node = spec.image.is_empty() || spec.has_shared_storage();
    let usual = if on_the_node { own.clone() } else { PosixUser::default() };
    match security.uid_gid_source() {
        UidGidSource::Unspecified => usual,
        UidGidSource::FromIdpToken => own.clone(),
        UidGidSource::FromTheImage => PosixUser::default(),
        UidGidSource::Custom => PosixUser {
            uid: security.run_as_uid.or(usual.uid),
            gid: security.run_as_gid.or(usual.gid),
            groups: groups_of(&security)
                .ok()
                .filter(|groups| !groups.is_empty())
                .unwrap_or(usual.groups),
        },
    }
}

/// Privileged mode is not among them: the policies decide that.
fn needed_by(spec: &WorkloadSpec, own: &PosixUser) -> BTreeSet<String> {
    if spec.image.is_empty() {
        return BTreeSet::new();
    }
    let (security, user, mounts) =
        (spec.security.clone().unwrap_or_default(), user_of(spec, own), spec.mounts());
    let is_shared = spec.has_shared_storage();
    let is_own_group = |group: &u32| own.gid == Some(*group) || own.groups.contains(group);
    let stays_own = user.uid == own.uid && user.gid.iter().chain(&user.groups).all(is_own_group);
    // A published port takes the place of whatever the node serves there.
    let takes_a_port =
        spec.ports.iter().filter_map(|port| port.external).any(|port| !FIXED_PORTS.contains(&port));
    let plain = [
        (privileges::HOST_NETWORK, security.host_network() || takes_a_port),
        (privileges::HOST_IPC, security.host_ipc()),
        (privileges::UNCONFINED, security.seccomp_profile_type() == SeccompProfile::Unconfined),
        // An image's set-user-id programs are one more way to choose a UID.
        (privileges::ANY_USER, is_shared && (!stays_own || security.allow_privilege_escalation())),
    ];
    let is_safe = |name: &str| {
        SAFE.contains(&name) || (!is_shared && SAFE_WITHOUT_SHARED_STORAGE.contains(&name))
    };
    (plain.into_iter().filter(|(_, needed)| *needed).map(|(word, _)| word.to_owned()))
        .chain(
            security
                .capabilities
                .iter()
                .filter(|name| !is_safe(name))
                .map(|name| privileges::capability(name)),
        )
        .chain(mounts.iter().filter_map(|mount| match mount.source {
            Source::HostPath(own) => Some(privileges::host_path(own)),
            Source::Nfs(own) => Some(privileges::nfs(&own.server)),
            _ => None,
        }))
        .collect()
}

/// Gives a new workload its user, and sorts its privileges into those that its project has and those that a node must.
pub(super) fn settle(
    state: &State,
    cluster: ClusterId,
    submitter: Actor,
    submitted: &mut WorkloadSubmitted,
) -> Result<(), Refusal> {
    let project = ProjectId(submitted.project_id);
    let own = posix_user_in(state, project, submitter);

    let allowed = state.projects.get(&project).map_or(&[][..], |project| &project.allow);
    let (needs, mut used) = (submitted.needs.get_or_insert_default(), BTreeSet::new());
    for (spec, pod) in [
        (&submitted.spec, &mut needs.worker),
        (&submitted.master_spec, &mut needs.master),
        (&submitted.leader_spec, &mut needs.leader),
    ] {
        let Some((spec, pod)) = spec.as_ref().zip(pod.as_mut()) else { continue };
        for needed in needed_by(spec, &own) {
            match allowed.iter().find(|allowed| covers(allowed, &needed)) {
                Some(allowed) => drop(used.insert(allowed.clone())),
                None => pod.privileges.push(needed),
            }
        }
        check_some_node_allows(state, cluster, project, &pod.privileges)?;
    }
    (submitted.user, submitted.allowed) = (Some(own), used.into_iter().collect());
    check_ports_are_free(state, cluster, submitted)
}

fn check_some_node_allows(
    state: &State,
    cluster: ClusterId,
    project: ProjectId,
    needed: &[String],
) -> Result<(), Refusal> {
    let lacking = |allowed: &[String]| -> Vec<&str> {
        needed
            .iter()
            .filter(|needed| !allowed.iter().any(|own| covers(own, needed)))
            .map(String::as_str)
            .collect()
    };
    let nodes = state
        .nodes
        .values()
        .take_while(|_| !needed.is_empty())
        .filter(|node| node.cluster == cluster);
    let fewest = nodes
        .map(|node| lacking(&node.inventory.allow))
        .min_by_key(Vec::len)
        .unwrap_or_else(|| lacking(&[]));
    if fewest.is_empty() {
        return Ok(());
    }
    let (project, needed, (low, high)) =
        (state.project_name(project), fewest.join(" "), FIXED_PORTS.into_inner());
    let hint = match fewest.contains(&privileges::HOST_NETWORK) {
        true => format!(" (a fixed port needs none from {low} to {high})"),
        false => String::new(),
    };
    let message = format!(
        "it needs {needed}, which neither project {project} nor a node that could run it allows; do without{hint}, or ask \
         an administrator for `allot project allow {project} {needed}`, or a node's operator for `allot agent --allow`"
    );
    Err(Refusal::new(ErrorCode::Policy, message))
}

/// A fixed port is the workload's in the whole cluster, so that it is free wherever the workload is placed.
fn check_ports_are_free(
    state: &State,
    cluster: ClusterId,
    submitted: &WorkloadSubmitted,
) -> Result<(), Refusal> {
    fn fixed(submitted: &WorkloadSubmitted) -> impl Iterator<Item = u32> {
        let specs =
            [&submitted.spec, &submitted.master_spec, &submitted.leader_spec].into_iter().flatten();
        specs.flat_map(|spec| &spec.ports).filter_map(|port| port.external)
    }
    let wanted: BTreeSet<_> = fixed(submitted).collect();
    let others = state.workloads.values().take_while(|_| !wanted.is_empty());
    let mut held = others
        .filter(|other| other.cluster == cluster && !other.is_over())
        .flat_map(|other| fixed(&other.submitted));
    held.find(|port| wanted.contains(port)).map_or(Ok(()), |port| {
        Err(Refusal::conflict(format!(
            "another workload has port {port}; choose another, or leave it out"
        ))
        .within("spec.ports"))
    })
}
