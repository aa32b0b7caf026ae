//! The public contract: the messages in `proto/`, their JSON form, subject names, units and limits.
//!
//! `build.rs` generates the message types, and they are all exported from the crate's root. This
//! crate decides nothing about a cluster, and does no I/O.

pub mod codes;
pub mod credential_keys;
pub mod credentials;
pub mod features;
pub mod fields;
mod json;
pub mod keys;
pub mod latency;
pub mod limits;
mod messages;
pub mod posix;
pub mod privileges;
pub mod readings;
mod refusal;
pub mod runai_fields;
pub mod sites;
mod spec;
pub mod subjects;
pub mod text;
pub mod units;

pub use generated::*;
pub use json::{Word, split_words};
pub use spec::{Mount, Source};

#[allow(clippy::large_enum_variant)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/allot.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/impls.rs"));
}

/// The newest version of the event log's format that this code knows. A new log gets this version.
/// An existing log keeps its version until an administrator raises it.
pub const LOG_VERSION: u32 = 2;

/// Allot's release version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The name of the first cluster, department and node pool. An empty name for one of those means
/// this name.
pub const DEFAULT: &str = "default";

/// The descriptors of all messages, as an encoded `google.protobuf.FileDescriptorSet`.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The environment variable with the secret that authenticates an MPI launcher to its workers.
pub const GANG_SECRET: &str = "ALLOT_GANG_SECRET";

/// The prefix of a personal credential's name, wherever that name is written.
pub const PERSONAL: &str = "my/";
