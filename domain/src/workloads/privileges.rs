//! Which user a pod runs as, and what it may reach on its node.
//!
//! Being allowed to submit work must not be a way to take over a node. So each setting that reaches
//! out of a container needs a privilege. A project can be given privileges by an administrator. Any
//! privilege that the project lacks must be allowed by the node's operator, and the pod is placed
//! only on such nodes.

use std::collections::BTreeSet;

use allot_bus_schemas::{
    Actor, ErrorCode, PosixUser, Refusal, SeccompProfile, Source, UidGidSource, WorkloadSpec,
    WorkloadSubmitted,
    posix::{FIXED_PORTS, assigned_id},
    privileges::{self, covers},
};

use super::spec::supplemental_groups;
use crate::{ClusterId, ProjectId, State, SubjectId, names::check_count, role, within::Within};

const MAX_PRIVILEGES_PER_PROJECT: usize = 256;

/// These capabilities need no privilege.
const SAFE_CAPABILITIES: [&str; 2] = ["IPC_LOCK", "NET_BIND_SERVICE"];

/// Root has these capabilities in any container, so they need a privilege only with shared storage,
/// where they would open other people's files.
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

/// Returns the user and groups under which somebody's work runs in a project. Allot assigns the ids
/// that their profile lacks, and the project's group is always among their groups.
pub fn posix_user_in(state: &State, project: ProjectId, actor: Actor) -> PosixUser {
    // An actor that is not a user or a service account has no profile.
    let member = state.access.members.get(&SubjectId(actor.id));
    let profile = member.map(|member| member.profile()).unwrap_or_default();
    let project_gid = assigned_id(project.0);
    let gid = profile.gid.unwrap_or(project_gid);
    let mut groups = profile.supplemental_groups;
    if gid != project_gid && !groups.contains(&project_gid) {
        groups.push(project_gid);
    }
    PosixUser { uid: Some(profile.uid.unwrap_or(assigned_id(actor.id))), gid: Some(gid), groups }
}

/// Checks a project's `allow` list, and returns it sorted and in the spelling that is stored.
pub(crate) fn read_allowed(specified: &[String]) -> Result<Vec<String>, Refusal> {
    check_count(specified.len(), MAX_PRIVILEGES_PER_PROJECT, "privileges")?;
    let mut allowed = BTreeSet::new();
    for text in specified {
        allowed.insert(privileges::read(text).within("allow")?);
    }
    Ok(allowed.into_iter().collect())
}

/// Returns the user that a pod of this spec runs as. Ids that are unset come from the image.
pub(super) fn user_of(spec: &WorkloadSpec, submitter: &PosixUser) -> PosixUser {
    let security = spec.security.clone().unwrap_or_default();
    let touches_host_files = spec.image.is_empty() || spec.has_shared_storage();
    let default = if touches_host_files { submitter.clone() } else { PosixUser::default() };
    match security.uid_gid_source() {
        UidGidSource::Unspecified => default,
        UidGidSource::FromIdpToken => submitter.clone(),
        UidGidSource::FromTheImage => PosixUser::default(),
        UidGidSource::Custom => PosixUser {
            uid: security.run_as_uid.or(default.uid),
            gid: security.run_as_gid.or(default.gid),
            groups: match supplemental_groups(&security) {
                Ok(groups) if !groups.is_empty() => groups,
                _ => default.groups,
            },
        },
    }
}

/// Returns the privileges that a spec needs. Privileged mode is not among them, because policies
/// decide who may use it.
fn needed_by(spec: &WorkloadSpec, submitter: &PosixUser) -> BTreeSet<String> {
    let mut needed = BTreeSet::new();
    if spec.image.is_empty() {
        return needed;
    }
    let security = spec.security.clone().unwrap_or_default();
    let has_shared_storage = spec.has_shared_storage();

    // A published port displaces whatever the node itself serves on that port.
    let displaces_a_port = external_ports(spec).any(|port| !FIXED_PORTS.contains(&port));
    if security.host_network() || displaces_a_port {
        needed.insert(privileges::HOST_NETWORK.to_owned());
    }
    if security.host_ipc() {
        needed.insert(privileges::HOST_IPC.to_owned());
    }
    if security.seccomp_profile_type() == SeccompProfile::Unconfined {
        needed.insert(privileges::UNCONFINED.to_owned());
    }
    // An image's setuid programs are one more way to choose a user.
    let can_be_another_user =
        !runs_as_submitter(spec, submitter) || security.allow_privilege_escalation();
    if has_shared_storage && can_be_another_user {
        needed.insert(privileges::ANY_USER.to_owned());
    }
    for name in &security.capabilities {
        let is_safe = SAFE_CAPABILITIES.contains(&name.as_str())
            || (!has_shared_storage && SAFE_WITHOUT_SHARED_STORAGE.contains(&name.as_str()));
        if !is_safe {
            needed.insert(privileges::capability(name));
        }
    }
    for mount in spec.mounts() {
        match mount.source {
            Source::HostPath(host_path) => needed.insert(privileges::host_path(host_path)),
            Source::Nfs(export) => needed.insert(privileges::nfs(&export.server)),
            _ => continue,
        };
    }
    needed
}

fn runs_as_submitter(spec: &WorkloadSpec, submitter: &PosixUser) -> bool {
    let user = user_of(spec, submitter);
    let is_submitters = |gid: &u32| submitter.gid == Some(*gid) || submitter.groups.contains(gid);
    user.uid == submitter.uid
        && user.gid.as_ref().is_none_or(is_submitters)
        && user.groups.iter().all(is_submitters)
}

/// Gives a new workload its user, and splits the privileges that it needs into those that its
/// project has and those that a node must allow.
pub(super) fn assign(
    state: &State,
    cluster: ClusterId,
    submitter: Actor,
    submitted: &mut WorkloadSubmitted,
) -> Result<(), Refusal> {
    let project = ProjectId(submitted.project_id);
    let user = posix_user_in(state, project, submitter);
    let project_allows = state.projects.get(&project).map_or(&[][..], |project| &project.allow);

    let mut needs = submitted.needs.take().unwrap_or_default();
    let mut used_from_project = BTreeSet::new();
    for (role, spec) in role::specs(submitted) {
        let Some(pod) = role.needs_mut(&mut needs) else { continue };
        for needed in needed_by(spec, &user) {
            if let Some(allowed) = project_allows.iter().find(|allowed| covers(allowed, &needed)) {
                used_from_project.insert(allowed.clone());
            } else {
                pod.privileges.push(needed);
            }
        }
        check_some_node_allows(state, cluster, project, &pod.privileges)?;
    }
    submitted.needs = Some(needs);
    submitted.user = Some(user);
    submitted.allowed = used_from_project.into_iter().collect();
    check_ports_are_free(state, cluster, submitted)
}

fn check_some_node_allows(
    state: &State,
    cluster: ClusterId,
    project: ProjectId,
    needed: &[String],
) -> Result<(), Refusal> {
    if needed.is_empty() {
        return Ok(());
    }
    let missing_from = |allowed: &[String]| -> Vec<&str> {
        let is_missing = |needed: &&str| !allowed.iter().any(|allowed| covers(allowed, needed));
        needed.iter().map(String::as_str).filter(is_missing).collect()
    };
    // The refusal names what is missing on the node that comes closest.
    let missing = state
        .nodes
        .values()
        .filter(|node| node.cluster == cluster)
        .map(|node| missing_from(&node.inventory.allow))
        .min_by_key(Vec::len)
        .unwrap_or_else(|| missing_from(&[]));
    if missing.is_empty() {
        return Ok(());
    }
    let hint = if missing.contains(&privileges::HOST_NETWORK) {
        format!(" (a fixed port needs none from {} to {})", FIXED_PORTS.start(), FIXED_PORTS.end())
    } else {
        String::new()
    };
    let project = state.project_name(project);
    let missing = missing.join(" ");
    let message = format!(
        "it needs {missing}, which neither project {project} nor a node that could run it allows; \
         do without{hint}, or ask an administrator for `allot project allow {project} {missing}`, \
         or a node's operator for `allot agent --allow`"
    );
    Err(Refusal::new(ErrorCode::Policy, message))
}

/// Refuses a fixed port (a node's port that the spec chooses with `external`) if another workload
/// has it. Such a port belongs to one workload in the whole cluster, so it is free on whichever
/// node the workload is placed.
fn check_ports_are_free(
    state: &State,
    cluster: ClusterId,
    submitted: &WorkloadSubmitted,
) -> Result<(), Refusal> {
    let wanted: BTreeSet<_> = fixed_ports(submitted).collect();
    if wanted.is_empty() {
        return Ok(());
    }
    let taken = state
        .workloads
        .values()
        .filter(|other| other.cluster == cluster && !other.is_over())
        .flat_map(|other| fixed_ports(&other.submitted))
        .find(|port| wanted.contains(port));
    if let Some(port) = taken {
        let problem = format!("another workload has port {port}; choose another, or leave it out");
        return Err(Refusal::conflict(problem).within("spec.ports"));
    }
    Ok(())
}

fn fixed_ports(submitted: &WorkloadSubmitted) -> impl Iterator<Item = u32> {
    role::specs(submitted).flat_map(|(_, spec)| external_ports(spec))
}

fn external_ports(spec: &WorkloadSpec) -> impl Iterator<Item = u32> {
    spec.ports.iter().filter_map(|port| port.external)
}
