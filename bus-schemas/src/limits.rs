//! The limits that both clients and services must know. `docs/reference/limits.md` lists them with
//! all other limits.

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;

/// The maximum size of one encoded action, and of one document of a manifest after its aliases have
/// been expanded.
pub const OBJECT_BYTES: usize = 256 * KIB;

/// The maximum size of one command's events, or of the placement of one gang (pods that start
/// together). It is half of a NATS message, so that either always fits in a commit.
pub const UNIT_BYTES: usize = 512 * KIB;

pub const ACTIONS_PER_COMMAND: usize = 1_000;

/// A page of an answer takes no more entries once it has this size. Even with the entry that
/// crossed the limit, the page fits in a NATS message of 1 MiB.
pub const PAGE_BYTES: usize = 384 * KIB;

/// The maximum length of a name, which is that of a DNS label.
pub const NAME_CHARACTERS: usize = 63;
/// The maximum length of a user's name, which is that of an e-mail address.
pub const USER_NAME_CHARACTERS: usize = 254;

pub const PODS_PER_WORKLOAD: u32 = 10_000;
pub const GPUS_PER_POD: u32 = 64;

/// This limit keeps the placement of the largest gang within [`UNIT_BYTES`].
pub const GPUS_PER_WORKLOAD: u64 = 131_072;

/// How long the reply to a command is remembered for retries, counted from the time in its id.
pub const COMMAND_MEMORY_MS: i64 = 15 * 60 * 1000;

/// How far a sender's clock may be ahead of the control service's.
pub const CLOCK_LEAD_MS: i64 = 5 * 60 * 1000;

/// The interval between an agent's heartbeats, unless a reply asks it for a longer one.
pub const HEARTBEAT_MS: u64 = 3_000;

/// The interval between an agent's samples of its node's utilization.
pub const SAMPLE_MS: u64 = 5_000;

/// The interval at which a service announces that it is alive.
pub const PRESENCE_MS: u64 = 1_000;

/// The maximum size of a compressed upload.
pub const UPLOAD_BYTES: usize = 64 * MIB;
/// The size of each part of an upload, except the last.
pub const UPLOAD_PART_BYTES: usize = 512 * KIB;

/// The maximum size of an upload once it is unpacked.
pub const UPLOAD_UNPACKED_BYTES: u64 = 1 << 30;
/// The maximum number of files and folders in an upload.
pub const UPLOAD_ENTRIES: usize = 100_000;

/// How many addresses a node or a pod may report besides its main one. A machine with a NIC for
/// each GPU has about 20.
pub const OTHER_ADDRESSES: usize = 64;

/// How many runs (attempts of pods) an agent may ask about in one `GetRetention`.
pub const RETENTION_RUNS: usize = 1_000;
