//! A permission is a verb on a noun, written `trainings:create`. Nouns have the names of Run:ai's API.

use std::{fmt, ops::BitOr};

use super::Level;

macro_rules! nouns {
    ($($noun:ident $word:literal, $read_from:ident, $write_from:ident, $reach:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Noun { $($noun),* }

        const NOUNS: &[(Noun, &str, Level, Level, Reach)] =
            &[$((Noun::$noun, $word, Level::$read_from, Level::$write_from, Reach::$reach)),*];
    };
}

/// Where a rule lets its holder read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    /// In its scope and beneath it.
    Down,
    /// Also in the scopes above, since these objects are shared down the tree.
    UpToo,
}

// After the word come the narrowest scopes in which a rule gives reading, and gives any other verb.
nouns! {
    Tenant "tenant", Project, Account, UpToo;
    Settings "settings", Project, Account, UpToo;
    SecuritySettings "security-settings", Project, Account, UpToo;
    BrandingSettings "branding-settings", Account, Account, Down;
    NotificationSettings "notification-settings", Account, Account, Down;
    EventsHistory "events-history", Project, Account, Down;
    Backups "backups", Account, Account, Down;

    Users "users", Project, Project, UpToo;
    UsersMinimal "users-minimal", Project, Account, UpToo;
    ServiceAccount "service-account", Project, Project, UpToo;
    AccessKeys "access-keys", Project, Project, Down;
    Roles "roles", Project, Account, UpToo;
    AccessRules "access_rules", Project, Project, Down;

    Cluster "cluster", Cluster, Cluster, Down;
    ClustersMinimal "clusters-minimal", Project, Account, UpToo;
    Department "department", Project, Department, UpToo;
    Project "project", Project, Project, Down;
    Nodes "nodes", Department, Cluster, UpToo;
    NodePools "nodepools", Department, Cluster, UpToo;
    NodePoolsMinimal "nodepools-minimal", Project, Account, UpToo;
    Topologies "network-topologies", Department, Cluster, UpToo;

    Workloads "workloads", Project, Project, Down;
    Trainings "trainings", Project, Project, Down;
    Workspaces "workspaces", Project, Project, Down;
    Inferences "inferences", Project, Project, Down;
    Applications "applications", Project, Project, Down;
    WorkloadProperties "workload-properties", Project, Account, UpToo;
    Policies "policies", Project, Project, UpToo;

    ComputeResources "compute-resources", Project, Project, UpToo;
    Credentials "credentials", Project, Project, UpToo;
    Environments "environments", Project, Project, UpToo;
    Registries "registries", Project, Project, UpToo;
    Templates "templates", Project, Project, UpToo;
    DataSources "data-sources", Project, Project, UpToo;
    DataVolumes "datavolumes", Project, Project, UpToo;
    PvcAssets "pvc-assets", Project, Project, UpToo;
    StorageClasses "storage-class-configuration", Project, Cluster, UpToo;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Read,
    Create,
    Update,
    Delete,
    // Of nodes. `Label` covers taints.
    Join,
    Cordon,
    Drain,
    Label,
    // Of workloads.
    Output,
    Exec,
    /// Delete, suspend and exec into those of others, even while that is kept to their creators.
    Administer,
}

const VERBS: [(Verb, &str); 11] = [
    (Verb::Read, "read"),
    (Verb::Create, "create"),
    (Verb::Update, "update"),
    (Verb::Delete, "delete"),
    (Verb::Join, "join"),
    (Verb::Cordon, "cordon"),
    (Verb::Drain, "drain"),
    (Verb::Label, "label"),
    (Verb::Output, "output"),
    (Verb::Exec, "exec"),
    (Verb::Administer, "administer"),
];

impl Verb {
    pub fn from_word(word: &str) -> Option<Self> {
        VERBS.iter().find(|(_, own)| *own == word).map(|(verb, _)| *verb)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permission(pub Noun, pub Verb);

impl Permission {
    pub(super) fn reaches_up(self) -> bool {
        self.1 == Verb::Read && NOUNS[self.0 as usize].4 == Reach::UpToo
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", NOUNS[self.0 as usize].1, VERBS[self.1 as usize].1)
    }
}

/// For each noun, a bit for each verb.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permissions([u16; NOUNS.len()]);

impl Permissions {
    pub const NONE: Self = Self([0; NOUNS.len()]);

    pub fn of(verbs: &[Verb], nouns: &[Noun]) -> Self {
        let mut set = Self::NONE;
        for noun in nouns {
            set.0[*noun as usize] = verbs.iter().fold(0, |bits, verb| bits | 1 << *verb as u16);
        }
        set
    }

    pub fn has(&self, Permission(noun, verb): Permission) -> bool {
        self.0[noun as usize] & 1 << verb as u16 != 0
    }

    pub fn iter(self) -> impl Iterator<Item = Permission> {
        let all =
            NOUNS.iter().flat_map(|(noun, ..)| VERBS.map(|(verb, _)| Permission(*noun, verb)));
        all.filter(move |permission| self.has(*permission))
    }

    /// Those that a rule in a scope of this level gives. A project's system administrator cannot drain a node.
    #[must_use]
    pub fn at(mut self, level: Level) -> Self {
        const READ: u16 = 1 << Verb::Read as u16;
        for (bits, (_, _, read_from, write_from, _)) in self.0.iter_mut().zip(NOUNS) {
            *bits &= if level >= *read_from { READ } else { 0 }
                | if level >= *write_from { !READ } else { 0 };
        }
        self
    }
}

impl BitOr for Permissions {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(std::array::from_fn(|noun| self.0[noun] | other.0[noun]))
    }
}
