//! Finding where the agent's own cgroups are, and what can be done beneath them.

use std::{collections::BTreeSet, fs, io, path::Path};

use procfs::process::Process;

use super::{Cgroup, DeviceNumber, Hierarchy, write};

/// In version 2 a cgroup that passes controllers down may hold no process, so the agent moves into this one beneath it.
const AGENT_LEAF: &str = "allot-agent";

/// The driver keeps its limits on GPU memory in `dmem`, where the kernel has that.
const WANTED: [&str; 5] = ["cpu", "cpuset", "dmem", "memory", "pids"];

#[derive(Clone)]
pub struct Cgroups {
    hierarchies: Vec<Hierarchy>,
    /// Of the pods' cgroups.
    parent: String,
    pub filters_devices: bool,
}

impl Cgroups {
    /// Call it before starting any process, since it may have to move this one.
    pub fn find() -> io::Result<Self> {
        let mut hierarchies = own_hierarchies().map_err(io::Error::other)?;
        // A container engine takes one path for all hierarchies, so the deepest of the agent's serves for all.
        let parent = hierarchies
            .iter()
            .map(|hierarchy| hierarchy.own.clone())
            .max_by_key(String::len)
            .unwrap_or_default();
        hierarchies.retain(|hierarchy| Path::new(&parent).starts_with(&hierarchy.own));

        let trial = format!("allot-{}", uuid::Uuid::new_v4());
        let mut refusal = io::Error::other("no cgroup file system is mounted");
        hierarchies.retain(|hierarchy| {
            let cgroup = cgroup_in(std::slice::from_ref(hierarchy), &parent, &trial);
            let made = cgroup.create().map_err(|error| refusal = error);
            cgroup.try_remove();
            made.is_ok()
        });
        if hierarchies.is_empty() {
            return Err(refusal);
        }
        hierarchies
            .iter_mut()
            .filter(|hierarchy| hierarchy.unified && hierarchy.own == parent)
            .for_each(pass_controllers_down);

        let cgroup = cgroup_in(&hierarchies, &parent, &trial);
        let filters_devices =
            cgroup.create().and_then(|()| cgroup.deny(&[DeviceNumber::default()])).is_ok();
        cgroup.try_remove();
        Ok(Self { hierarchies, parent, filters_devices })
    }

    pub fn has(&self, controller: &str) -> bool {
        self.hierarchies.iter().any(|hierarchy| hierarchy.has(controller))
    }

    pub fn is_hybrid(&self) -> bool {
        [true, false]
            .iter()
            .all(|unified| self.hierarchies.iter().any(|hierarchy| hierarchy.unified == *unified))
    }

    /// The names of all the cgroups that are where pods' cgroups go.
    pub fn names(&self) -> BTreeSet<String> {
        let parents = self.hierarchies.iter().flat_map(|hierarchy| {
            [&hierarchy.own, &self.parent].map(|path| hierarchy.folder(path))
        });
        let entries = parents.flat_map(fs::read_dir).flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    /// The tightest limit on the memory of the agent and all its pods together.
    pub fn memory_limit(&self) -> Option<u64> {
        let hierarchy = self.hierarchies.iter().find(|hierarchy| hierarchy.has("memory"))?;
        let file = if hierarchy.unified { "memory.max" } else { "memory.limit_in_bytes" };
        let folder = hierarchy.folder(&hierarchy.own);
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

fn own_hierarchies() -> procfs::ProcResult<Vec<Hierarchy>> {
    let (mounts, memberships) = (Process::myself()?.mountinfo()?, Process::myself()?.cgroups()?);
    let hierarchy = |member: procfs::ProcessCGroup| {
        let unified = member.hierarchy == 0;
        let own = member
            .pathname
            .strip_suffix(AGENT_LEAF)
            .filter(|above| above.ends_with('/'))
            .map(|above| above.trim_end_matches('/'));
        let own = own
            .map_or(member.pathname.as_str(), |above| if above.is_empty() { "/" } else { above });
        let mount = mounts.iter().rev().find(|mount| {
            let has = |controller: &String| {
                mount.super_options.contains_key(controller.split('=').next().unwrap_or_default())
            };
            mount.fs_type == if unified { "cgroup2" } else { "cgroup" }
                && member.controllers.iter().all(has)
                && Path::new(own).starts_with(&mount.root)
        })?;
        let (root, own) = (mount.root.clone(), own.to_owned());
        Some(Hierarchy {
            mount: mount.mount_point.to_str()?.to_owned(),
            root,
            controllers: member.controllers,
            unified,
            own,
        })
    };
    Ok(memberships.into_iter().filter_map(hierarchy).collect())
}

/// It works only if the agent is alone in its cgroup. Otherwise pods have cgroups, but no limits.
fn pass_controllers_down(hierarchy: &mut Hierarchy) {
    let folder = hierarchy.folder(&hierarchy.own);
    let listed = |file: &str| -> Vec<String> {
        let words = fs::read_to_string(folder.join(file)).unwrap_or_default();
        words.split_whitespace().filter(|word| WANTED.contains(word)).map(str::to_owned).collect()
    };
    let wanted = listed("cgroup.controllers");
    let enable = || {
        write(
            &folder,
            "cgroup.subtree_control",
            wanted.iter().map(|name| format!("+{name} ")).collect::<String>(),
        )
    };
    let is_alone = fs::read_to_string(folder.join("cgroup.procs"))
        .is_ok_and(|pids| pids.trim() == std::process::id().to_string());
    if !wanted.is_empty() && enable().is_err() && is_alone {
        let leaf = folder.join(AGENT_LEAF);
        fs::create_dir_all(&leaf)
            .and_then(|()| write(&leaf, "cgroup.procs", 0))
            .and_then(|()| enable())
            .ok();
    }
    hierarchy.controllers = listed("cgroup.subtree_control");
}
