//! Permissions and sets of them. A permission is a verb on a noun, written `trainings:create`.
//! The nouns are spelled as in Run:ai's API.

use std::{fmt, ops::BitOr};

use super::Level;

/// Defines [`Noun`], and the table `NOUNS` with one entry for each noun in the same order.
macro_rules! nouns {
    ($($noun:ident $word:literal, $read_from:ident, $write_from:ident, $reach:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Noun { $($noun),* }

        const NOUNS: &[NounEntry] = &[$(
            NounEntry {
                noun: Noun::$noun,
                word: $word,
                read_from: Level::$read_from,
                write_from: Level::$write_from,
                reach: Reach::$reach,
            }
        ),*];
    };
}

struct NounEntry {
    noun: Noun,
    word: &'static str,
    /// The narrowest level at which an access rule can give the verb `read` on this noun.
    read_from: Level,
    /// The narrowest level at which an access rule can give any other verb on this noun.
    write_from: Level,
    reach: Reach,
}

/// In which scopes an access rule lets its holder read a noun's objects.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    /// In the rule's scope and beneath it.
    Down,
    /// Also in the scopes above, because the objects there are shared with the scopes beneath them.
    UpToo,
}

// The columns are the fields of `NounEntry`: noun, word, read_from, write_from and reach.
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
    // These four apply only to nodes. `Label` covers taints too.
    Join,
    Cordon,
    Drain,
    Label,
    // These three apply only to workloads.
    Output,
    Exec,
    /// Delete, suspend and exec into other people's workloads while `restrictToCreator` is on.
    Administer,
}

/// Each verb with its word, in the order of [`Verb`].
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
    const fn bit(self) -> u16 {
        1 << self as u16
    }

    pub fn from_word(word: &str) -> Option<Self> {
        VERBS.iter().find(|(_, verb_word)| *verb_word == word).map(|(verb, _)| *verb)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permission(pub Noun, pub Verb);

impl Permission {
    /// Whether a rule that gives this permission also gives it in the scopes above the rule's.
    pub(super) fn reaches_up(self) -> bool {
        let Self(noun, verb) = self;
        verb == Verb::Read && NOUNS[noun as usize].reach == Reach::UpToo
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(noun, verb) = *self;
        let (_, verb_word) = VERBS[verb as usize];
        write!(f, "{}:{verb_word}", NOUNS[noun as usize].word)
    }
}

/// A set of permissions. It holds one bit mask of verbs for each noun.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permissions([u16; NOUNS.len()]);

impl Permissions {
    pub const NONE: Self = Self([0; NOUNS.len()]);

    /// Returns the set that allows every one of `verbs` on every one of `nouns`.
    pub fn of(verbs: &[Verb], nouns: &[Noun]) -> Self {
        let mut set = Self::NONE;
        for noun in nouns {
            set.0[*noun as usize] = verbs.iter().fold(0, |bits, verb| bits | verb.bit());
        }
        set
    }

    pub fn has(&self, Permission(noun, verb): Permission) -> bool {
        self.0[noun as usize] & verb.bit() != 0
    }

    pub fn iter(self) -> impl Iterator<Item = Permission> {
        let all =
            NOUNS.iter().flat_map(|entry| VERBS.map(|(verb, _)| Permission(entry.noun, verb)));
        all.filter(move |permission| self.has(*permission))
    }

    /// Keeps the permissions that a rule at this level can give. For example, the system
    /// administrator role does not let its holder drain a node if it is given in a project.
    #[must_use]
    pub fn at(mut self, level: Level) -> Self {
        let read = Verb::Read.bit();
        for (verbs, entry) in self.0.iter_mut().zip(NOUNS) {
            if level < entry.read_from {
                *verbs &= !read;
            }
            if level < entry.write_from {
                *verbs &= read;
            }
        }
        self
    }
}

/// Collects the union of the sets.
impl FromIterator<Self> for Permissions {
    fn from_iter<I: IntoIterator<Item = Self>>(sets: I) -> Self {
        sets.into_iter().fold(Self::NONE, BitOr::bitor)
    }
}

impl BitOr for Permissions {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(std::array::from_fn(|noun| self.0[noun] | other.0[noun]))
    }
}
