//! Finding where the agent's own cgroups are, and what can be done beneath them.

use std::{collections::BTreeSet, fs, io, path::Path};

use procfs::{
    ProcessCGroup,
    process::{MountInfo, Process},
};

use super::{Cgroup, DeviceNumber, Hierarchy, write};

/// In version 2, a cgroup that enables controllers for its children may hold no process. So the
/// agent moves into a child of this name.
const AGENT_LEAF: &str = "allot-agent";

/// The controllers to enable for pods in version 2. If the kernel has the `dmem` controller, the
/// GPU driver uses it to limit GPU memory.
const WANTED_CONTROLLERS: [&str; 5] = ["cpu", "cpuset", "dmem", "memory", "pids"];

/// The hierarchies in which this agent can create cgroups.
#[derive(Clone)]
pub struct Cgroups {
    hierarchies: Vec<Hierarchy>,
    /// The parent of the pods' cgroups.
    parent: String,
    /// Whether a pod's cgroup can deny the pod access to devices.
    pub filters_devices: bool,
}

impl Cgroups {
    /// Finds out what works by creating a trial cgroup. Call it before starting any process, since
    /// it may have to move this one.
    pub fn find() -> io::Result<Self> {
        let mut hierarchies = agent_hierarchies().map_err(io::Error::other)?;
        // A container engine takes one path for all hierarchies, so the deepest of the agent's
        // cgroups is the parent in all of them.
        let parent = hierarchies
            .iter()
            .map(|hierarchy| hierarchy.agent_cgroup.clone())
            .max_by_key(String::len)
            .unwrap_or_default();
        hierarchies.retain(|hierarchy| Path::new(&parent).starts_with(&hierarchy.agent_cgroup));

        let trial = format!("allot-{}", uuid::Uuid::new_v4());
        let mut last_error = io::Error::other("no cgroup file system is mounted");
        hierarchies.retain(|hierarchy| {
            let cgroup = cgroup_in(std::slice::from_ref(hierarchy), &parent, &trial);
            let created = cgroup.create().map_err(|error| last_error = error);
            cgroup.try_remove();
            created.is_ok()
        });
        if hierarchies.is_empty() {
            return Err(last_error);
        }
        for hierarchy in &mut hierarchies {
            if hierarchy.unified && hierarchy.agent_cgroup == parent {
                enable_controllers(hierarchy);
            }
        }

        let cgroup = cgroup_in(&hierarchies, &parent, &trial);
        let filters_devices =
            cgroup.create().and_then(|()| cgroup.deny(&[DeviceNumber::default()])).is_ok();
        cgroup.try_remove();
        Ok(Self { hierarchies, parent, filters_devices })
    }

    pub fn has(&self, controller: &str) -> bool {
        self.hierarchies.iter().any(|hierarchy| hierarchy.has(controller))
    }

    /// Returns whether hierarchies of both versions are in use.
    pub fn is_hybrid(&self) -> bool {
        self.hierarchies.iter().any(|hierarchy| hierarchy.unified)
            && self.hierarchies.iter().any(|hierarchy| !hierarchy.unified)
    }

    /// Returns the names of all the cgroups in the places where pods' cgroups are created.
    pub fn names(&self) -> BTreeSet<String> {
        let parents = self.hierarchies.iter().flat_map(|hierarchy| {
            [&hierarchy.agent_cgroup, &self.parent].map(|path| hierarchy.folder(path))
        });
        let entries = parents.flat_map(fs::read_dir).flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    /// Returns the tightest limit on the memory of the agent and all its pods together, in bytes.
    pub fn memory_limit(&self) -> Option<u64> {
        let hierarchy = self.hierarchies.iter().find(|hierarchy| hierarchy.has("memory"))?;
        let file = if hierarchy.unified { "memory.max" } else { "memory.limit_in_bytes" };
        let folder = hierarchy.folder(&hierarchy.agent_cgroup);
        let enclosing = folder.ancestors().take_while(|above| above.starts_with(&hierarchy.mount));
        enclosing
            .filter_map(|above| fs::read_to_string(above.join(file)).ok()?.trim().parse().ok())
            .min()
    }

    pub fn named(&self, name: &str) -> Cgroup {
        cgroup_in(&self.hierarchies, &self.parent, name)
    }
}

fn cgroup_in(hierarchies: &[Hierarchy], parent: &str, name: &str) -> Cgroup {
    Cgroup {
        hierarchies: hierarchies.to_vec(),
        path: format!("{}/{name}", parent.trim_end_matches('/')),
    }
}

/// Returns each mounted hierarchy of which the agent is a member.
fn agent_hierarchies() -> procfs::ProcResult<Vec<Hierarchy>> {
    let agent = Process::myself()?;
    let mounts = agent.mountinfo()?.0;
    let memberships = agent.cgroups()?.into_iter();
    Ok(memberships.filter_map(|membership| hierarchy_of(membership, &mounts)).collect())
}

fn hierarchy_of(membership: ProcessCGroup, mounts: &[MountInfo]) -> Option<Hierarchy> {
    let unified = membership.hierarchy == 0;
    let agent_cgroup = without_agent_leaf(&membership.pathname);
    let is_mount_of_hierarchy = |mount: &&MountInfo| {
        // A named hierarchy is listed as `name=NAME`, and its mount option is `name`.
        let has_controller = |controller: &String| {
            mount.super_options.contains_key(controller.split('=').next().unwrap_or_default())
        };
        mount.fs_type == if unified { "cgroup2" } else { "cgroup" }
            && membership.controllers.iter().all(has_controller)
            && Path::new(agent_cgroup).starts_with(&mount.root)
    };
    // A later mount may cover an earlier one.
    let mount = mounts.iter().rev().find(is_mount_of_hierarchy)?;
    Some(Hierarchy {
        mount: mount.mount_point.to_str()?.to_owned(),
        root: mount.root.clone(),
        agent_cgroup: agent_cgroup.to_owned(),
        controllers: membership.controllers,
        unified,
    })
}

/// An agent that has already moved into its leaf still creates its pods' cgroups beside the leaf.
fn without_agent_leaf(cgroup: &str) -> &str {
    match cgroup.rsplit_once('/') {
        Some(("", AGENT_LEAF)) => "/",
        Some((parent, AGENT_LEAF)) => parent,
        _ => cgroup,
    }
}

/// Enables controllers for the children of the agent's cgroup in version 2, and records which are
/// enabled.
///
/// This works only if the agent is alone in its cgroup. Otherwise pods have cgroups, but no limits.
fn enable_controllers(hierarchy: &mut Hierarchy) {
    let folder = hierarchy.folder(&hierarchy.agent_cgroup);
    let controllers_in = |file: &str| -> Vec<String> {
        let Ok(names) = fs::read_to_string(folder.join(file)) else { return Vec::new() };
        let wanted = names.split_whitespace().filter(|name| WANTED_CONTROLLERS.contains(name));
        wanted.map(str::to_owned).collect()
    };
    let available = controllers_in("cgroup.controllers");
    let request: String = available.iter().map(|name| format!("+{name} ")).collect();
    let enable = || write(&folder, "cgroup.subtree_control", &request);
    let is_alone = fs::read_to_string(folder.join("cgroup.procs"))
        .is_ok_and(|pids| pids.trim() == std::process::id().to_string());
    if !available.is_empty() && enable().is_err() && is_alone {
        move_into(&folder.join(AGENT_LEAF)).and_then(|()| enable()).ok();
    }
    hierarchy.controllers = controllers_in("cgroup.subtree_control");
}

fn move_into(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    write(folder, "cgroup.procs", 0)
}
