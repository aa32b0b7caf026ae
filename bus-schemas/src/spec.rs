//! Ways of looking at a spec that the rules and the agent share.

use std::path::Path;

use crate::{
    ConfigMapVolume, EmptyDir, Git, HostPath, Medium, Nfs, Probe, S3, SecretVolume, WorkloadKind,
    WorkloadSpec, credential_keys as keys,
};

#[derive(Clone, Copy)]
pub struct Mount<'a> {
    /// In the container.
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
    /// By its name.
    Volume(&'a str),
}

impl Source<'_> {
    /// Other people's files may be there, which only their owners and modes protect.
    pub fn is_shared(self) -> bool {
        matches!(self, Self::HostPath(_) | Self::Nfs(_) | Self::Volume(_))
    }

    /// Whether it is a folder that the node makes on its disk for each run.
    pub fn is_scratch(self) -> bool {
        match self {
            Self::Git(_) => true,
            Self::EmptyDir(empty_dir) => empty_dir.medium() != Medium::Memory,
            _ => false,
        }
    }
}

impl WorkloadSpec {
    /// What a master or a leader does not inherit, for one that is to be like its workers.
    #[must_use]
    pub fn placed_alike(&self) -> Self {
        let Self { compute, node_affinity_required, node_type, tolerations, .. } = self.clone();
        Self { compute, node_affinity_required, node_type, tolerations, ..Self::default() }
    }

    pub fn mounts(&self) -> Vec<Mount<'_>> {
        let Some(all) = &self.storage else { return Vec::new() };
        let mount = |path, is_writable, source| Mount { path, is_writable, source };
        let asked = |read_only: Option<bool>| read_only == Some(false);
        (all.host_path
            .iter()
            .map(|own| mount(&own.mount_path, asked(own.read_only), Source::HostPath(own))))
        .chain(
            all.nfs
                .iter()
                .map(|own| mount(&own.mount_path, asked(own.read_only), Source::Nfs(own))),
        )
        .chain(
            all.pvc
                .iter()
                .map(|own| mount(&own.path, !own.read_only(), Source::Volume(&own.claim_name))),
        )
        .chain(
            all.data_volume
                .iter()
                .map(|own| mount(&own.mount_path, false, Source::Volume(&own.id))),
        )
        .chain(all.empty_dir_volume.iter().map(|own| mount(&own.path, true, Source::EmptyDir(own))))
        .chain(all.git.iter().map(|own| mount(&own.path, true, Source::Git(own))))
        .chain(all.s3.iter().map(|own| mount(&own.path, true, Source::S3(own))))
        .chain(
            all.config_map_volume
                .iter()
                .map(|own| mount(&own.mount_path, false, Source::ConfigMap(own))),
        )
        .chain(
            all.secret_volume.iter().map(|own| mount(&own.mount_path, false, Source::Secret(own))),
        )
        .collect()
    }

    /// The innermost mount that this path of the container lies in.
    pub fn mount_holding(&self, path: &str) -> Option<Mount<'_>> {
        let holders =
            self.mounts().into_iter().filter(|mount| Path::new(path).starts_with(mount.path));
        holders.max_by_key(|mount| mount.path.len())
    }

    /// Whether the pod's home directory lasts across its attempts.
    ///
    /// A replica's home does not. It mostly holds downloaded models, which every update would leave behind.
    pub fn keeps_home(&self, kind: WorkloadKind) -> bool {
        match kind {
            WorkloadKind::Inference => false,
            WorkloadKind::Workspace => {
                !self.image.is_empty() || self.create_home_dir.unwrap_or(true)
            }
            _ => self.create_home_dir(),
        }
    }

    /// Whether Allot keeps any files for the pod. One that works in storage of its own may have none to keep.
    pub fn keeps_files(&self, kind: WorkloadKind) -> bool {
        let keeps_working_dir = if self.image.is_empty() {
            self.working_dir.is_empty()
        } else {
            self.working_dir != "/"
                && self
                    .mount_holding(&self.working_dir)
                    .is_none_or(|mount| mount.source.is_scratch())
        };
        keeps_working_dir || self.upload.is_some() || self.keeps_home(kind)
    }

    pub fn has_shared_storage(&self) -> bool {
        self.mounts().iter().any(|mount| mount.source.is_shared())
    }

    /// Those that the gateway reaches: the serving port, and then the exposed ones.
    pub fn served_ports(&self) -> impl Iterator<Item = u32> {
        self.serving_port
            .iter()
            .map(|own| own.container)
            .chain(self.exposed_urls.iter().map(|own| own.container))
    }

    pub fn readiness_probe(&self) -> Option<&Probe> {
        self.probes.as_ref()?.readiness.as_ref()
    }
}

fn or<'a>(stated: &'a str, usual: &'a str) -> &'a str {
    if stated.is_empty() { usual } else { stated }
}

impl Git {
    /// In its credential: those of the user and the password.
    pub fn keys(&self) -> [&str; 2] {
        [
            or(&self.secret_key_of_user, keys::USERNAME),
            or(&self.secret_key_of_password, keys::PASSWORD),
        ]
    }

    pub fn wanted(&self) -> &str {
        or(&self.revision, or(&self.branch, "HEAD"))
    }

    pub fn uses_ssh(&self) -> bool {
        !["http://", "https://", "git://"].iter().any(|scheme| self.repository.starts_with(scheme))
    }
}

impl S3 {
    /// In its credential: those of the key's id and of its secret.
    pub fn keys(&self) -> [&str; 2] {
        [
            or(&self.secret_key_of_access_key_id, keys::ACCESS_KEY_ID),
            or(&self.secret_key_of_secret_key, keys::SECRET_ACCESS_KEY),
        ]
    }
}

impl crate::ServingPort {
    /// Who may call it, for people.
    pub fn audience(&self) -> String {
        let groups = self.authorized_groups.iter().map(|name| format!("group {name}"));
        let named = ["its creator".to_owned()]
            .into_iter()
            .chain(self.authorized_users.iter().cloned())
            .chain(groups);
        match self.authorization_type() {
            crate::Audience::Public => "anyone, without a sign-in".into(),
            crate::Audience::AuthorizedUsersOrGroups => named.collect::<Vec<_>>().join(", "),
            _ => "all who have signed in".into(),
        }
    }
}
