//! The bounds that both sides of the bus must know. `docs/reference/limits.md` lists them with the rest.

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;

/// One encoded action, and one document of a manifest after its aliases are expanded.
pub const OBJECT_BYTES: usize = 256 * KIB;

/// One command's events, or one gang's placement. Half a NATS message, so that it always fits in a commit.
pub const UNIT_BYTES: usize = 512 * KIB;

pub const ACTIONS_PER_COMMAND: usize = 1_000;

/// An answer stops growing here. With its last entry it still fits in NATS's 1 MiB.
pub const PAGE_BYTES: usize = 384 * KIB;

pub const NAME_CHARACTERS: usize = 63;
/// The longest e-mail address.
pub const USER_NAME_CHARACTERS: usize = 254;
pub const PODS_PER_WORKLOAD: u32 = 10_000;
pub const GPUS_PER_POD: u32 = 64;

/// Keeps the placement of the largest gang within [`UNIT_BYTES`].
pub const GPUS_PER_WORKLOAD: u64 = 131_072;

/// How long a command's answer is remembered, counted from the time in its id.
pub const COMMAND_MEMORY_MS: i64 = 15 * 60 * 1000;

/// How far ahead of the control service a sender's clock may be.
pub const CLOCK_LEAD_MS: i64 = 5 * 60 * 1000;

/// How often an agent says that it is alive, unless it is asked to say so less often.
pub const HEARTBEAT_MS: u64 = 3_000;

/// How often an agent says how much of its node is used.
pub const SAMPLE_MS: u64 = 5_000;

/// How often a service says that it is alive.
pub const PRESENCE_MS: u64 = 1_000;

/// An upload, compressed, and each of its parts.
pub const UPLOAD_BYTES: usize = 64 * MIB;
pub const UPLOAD_PART_BYTES: usize = 512 * KIB;

/// An upload once it is unpacked: its size, and how many files and folders it has.
pub const UPLOAD_UNPACKED_BYTES: u64 = 1 << 30;
pub const UPLOAD_ENTRIES: usize = 100_000;

/// How many addresses a node or a pod reports besides its main one. A machine with a NIC for each GPU has about 20.
pub const OTHER_ADDRESSES: usize = 64;

/// How many runs an agent may ask about in one `GetRetention`.
pub const RETENTION_RUNS: usize = 1_000;
