//! Questions about a workload's spec that the control service and the agent must answer alike.

use std::path::Path;

use crate::{
    Audience, ConfigMapVolume, EmptyDir, Git, HostPath, Medium, Nfs, Probe, S3, SecretVolume,
    ServingPort, WorkloadKind, WorkloadSpec, credential_keys,
};

/// One entry from any of the lists in a spec's `storage`.
#[derive(Clone, Copy)]
pub struct Mount<'a> {
    /// Where the mount appears in the container.
    pub path: &'a str,
    pub is_writable: bool,
    pub source: Source<'a>,
}

#[derive(Clone, Copy)]
pub enum Source<'a> {
    HostPath(&'a HostPath),
    EmptyDir(&'a EmptyDir),
    Nfs(&'a Nfs),
    Git(&'a Git),
    S3(&'a S3),
    ConfigMap(&'a ConfigMapVolume),
    Secret(&'a SecretVolume),
    /// The named volume that has this name.
    Volume(&'a str),
}

impl Source<'_> {
    /// Whether the source may hold other people's files, which are protected only by Unix ownership
    /// and permissions.
    pub fn is_shared(self) -> bool {
        matches!(self, Self::HostPath(_) | Self::Nfs(_) | Self::Volume(_))
    }

    /// Whether the source is a folder that the node creates on its disk for each attempt of the
    /// pod.
    pub fn is_scratch(self) -> bool {
        match self {
            Self::Git(_) => true,
            Self::EmptyDir(empty_dir) => empty_dir.medium() != Medium::Memory,
            _ => false,
        }
    }
}

impl WorkloadSpec {
    /// Returns a spec with only the fields that decide where a pod is placed. A distributed
    /// workload's master or leader pod does not inherit these fields from the workers' spec. To
    /// place that pod like the workers, use the result as its spec.
    #[must_use]
    pub fn placement_fields(&self) -> Self {
        let Self { compute, node_affinity_required, node_type, tolerations, .. } = self.clone();
        Self { compute, node_affinity_required, node_type, tolerations, ..Self::default() }
    }

    pub fn mounts(&self) -> Vec<Mount<'_>> {
        let mut mounts = Vec::new();
        let Some(storage) = &self.storage else { return mounts };
        let writable = |path, source| Mount { path, is_writable: true, source };
        let read_only = |path, source| Mount { path, is_writable: false, source };

        // Host paths and NFS exports are read-only unless the spec says otherwise.
        for host_path in &storage.host_path {
            let is_writable = host_path.read_only == Some(false);
            let source = Source::HostPath(host_path);
            mounts.push(Mount { path: &host_path.mount_path, is_writable, source });
        }
        for nfs in &storage.nfs {
            let is_writable = nfs.read_only == Some(false);
            mounts.push(Mount { path: &nfs.mount_path, is_writable, source: Source::Nfs(nfs) });
        }
        for pvc in &storage.pvc {
            let source = Source::Volume(&pvc.claim_name);
            mounts.push(Mount { path: &pvc.path, is_writable: !pvc.read_only(), source });
        }
        for volume in &storage.data_volume {
            mounts.push(read_only(&volume.mount_path, Source::Volume(&volume.id)));
        }
        for empty_dir in &storage.empty_dir_volume {
            mounts.push(writable(&empty_dir.path, Source::EmptyDir(empty_dir)));
        }
        for git in &storage.git {
            mounts.push(writable(&git.path, Source::Git(git)));
        }
        for bucket in &storage.s3 {
            mounts.push(writable(&bucket.path, Source::S3(bucket)));
        }
        for config_map in &storage.config_map_volume {
            mounts.push(read_only(&config_map.mount_path, Source::ConfigMap(config_map)));
        }
        for secret in &storage.secret_volume {
            mounts.push(read_only(&secret.mount_path, Source::Secret(secret)));
        }
        mounts
    }

    /// Returns the innermost mount that contains this path of the container.
    pub fn mount_holding(&self, path: &str) -> Option<Mount<'_>> {
        self.mounts()
            .into_iter()
            .filter(|mount| Path::new(path).starts_with(mount.path))
            .max_by_key(|mount| mount.path.len())
    }

    /// Whether the pod's home directory lasts across its attempts.
    ///
    /// The home of an inference replica never lasts. It mostly holds downloaded models, and since
    /// an update replaces the replicas, each update would leave unused copies on disk.
    pub fn keeps_home(&self, kind: WorkloadKind) -> bool {
        match kind {
            WorkloadKind::Inference => false,
            WorkloadKind::Workspace => {
                !self.image.is_empty() || self.create_home_dir.unwrap_or(true)
            }
            _ => self.create_home_dir(),
        }
    }

    /// Whether Allot keeps any of the pod's files across attempts: its working directory, its
    /// upload or its home. A working directory in storage that the user provides does not count.
    pub fn keeps_files(&self, kind: WorkloadKind) -> bool {
        self.keeps_working_dir() || self.upload.is_some() || self.keeps_home(kind)
    }

    fn keeps_working_dir(&self) -> bool {
        let is_host_process = self.image.is_empty();
        if is_host_process {
            return self.working_dir.is_empty();
        }
        self.working_dir != "/"
            && self.mount_holding(&self.working_dir).is_none_or(|mount| mount.source.is_scratch())
    }

    pub fn has_shared_storage(&self) -> bool {
        self.mounts().iter().any(|mount| mount.source.is_shared())
    }

    /// Returns the ports that the gateway serves: the serving port, and then the exposed ones.
    pub fn served_ports(&self) -> impl Iterator<Item = u32> {
        let serving = self.serving_port.as_ref().map(|port| port.container);
        serving.into_iter().chain(self.exposed_urls.iter().map(|url| url.container))
    }

    pub fn readiness_probe(&self) -> Option<&Probe> {
        self.probes.as_ref()?.readiness.as_ref()
    }
}

fn or_default<'a>(specified: &'a str, default: &'a str) -> &'a str {
    if specified.is_empty() { default } else { specified }
}

impl Git {
    /// Returns the keys under which the checkout's credential has the user name and the password.
    pub fn keys(&self) -> [&str; 2] {
        [
            or_default(&self.secret_key_of_user, credential_keys::USERNAME),
            or_default(&self.secret_key_of_password, credential_keys::PASSWORD),
        ]
    }

    /// Returns what to check out: the revision, or else the branch, or else `HEAD`.
    pub fn wanted(&self) -> &str {
        or_default(&self.revision, or_default(&self.branch, "HEAD"))
    }

    pub fn uses_ssh(&self) -> bool {
        !["http://", "https://", "git://"].iter().any(|scheme| self.repository.starts_with(scheme))
    }
}

impl S3 {
    /// Returns the keys under which the bucket's credential has the access key's id and its secret.
    pub fn keys(&self) -> [&str; 2] {
        [
            or_default(&self.secret_key_of_access_key_id, credential_keys::ACCESS_KEY_ID),
            or_default(&self.secret_key_of_secret_key, credential_keys::SECRET_ACCESS_KEY),
        ]
    }
}

impl ServingPort {
    /// Says in words who may call the port.
    pub fn audience(&self) -> String {
        match self.authorization_type() {
            Audience::Public => "anyone, without a sign-in".to_owned(),
            Audience::AuthorizedUsersOrGroups => {
                let mut callers = vec!["its creator".to_owned()];
                callers.extend(self.authorized_users.iter().cloned());
                callers.extend(self.authorized_groups.iter().map(|name| format!("group {name}")));
                callers.join(", ")
            }
            Audience::AuthenticatedUsers => "all who have signed in".to_owned(),
            Audience::Unspecified | Audience::ProjectMembers => "the project's members".to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_that_names_no_audience_is_described_as_open_to_the_project_only() {
        let mut port = ServingPort::default();
        assert_eq!(port.audience(), "the project's members");
        port.set_authorization_type(Audience::AuthenticatedUsers);
        assert_eq!(port.audience(), "all who have signed in");
    }
}
