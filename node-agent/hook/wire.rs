//! The files and messages that the agent and the hook library share. Both compile this file. The
//! hook library is loaded into pods that share a GPU, and intercepts their calls to the driver.
//!
//! A running pod keeps its library when the agent is upgraded, so no name or number here may change
//! its meaning. Each side ignores a message that it does not know.

/// The file beside the library that says what the pod may have. Each line is a word and a number.
/// The first gives the mode. Each other gives a GPU's UUID, and the pod's limit on it in bytes.
pub const TERMS: &str = "gpu-terms";

/// The empty file beside the library on which the pod's processes hold locks to count their memory.
pub const LEDGER: &str = "gpu-ledger";

/// The socket beside the library on which the agent listens.
pub const SOCKET: &str = "gpu-socket";

/// The mode in which the library only enforces memory limits.
pub const LIMITS: &str = "limits";

/// The mode for time slicing. Its number is how many milliseconds a process may be without work
/// before it releases its lease, the right to launch kernels.
pub const TURNS: &str = "turns";

/// The mode in which an idle pod's GPU memory may be swapped out to the node's memory.
pub const SWAP: &str = "swap";

/// A message with two numbers has a GPU, named by its index in the terms, and an amount in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    // A process sends these.
    /// The process holds this much GPU memory in total. It sends this each time it connects.
    Holds(u32, u64),
    /// The process wants to allocate this much more, and waits for `Granted` or `Denied`.
    Needs(u32, u64),
    /// The process has freed this much.
    Frees(u32, u64),
    /// The process has called the driver since it last sent this message.
    Active,
    /// The process wants to launch a kernel, and waits for `LeaseGranted`.
    WantsLease,
    /// Everything that the process launched under the grant with this id has run.
    ReleasesLease(u64),

    // The agent sends these.
    Granted,
    Denied,
    /// The process may launch kernels. The number is the id of this grant.
    LeaseGranted(u64),
    /// The process must stop launching, and release the lease once its kernels have run.
    LeaseExpired,
}

/// A frame has 4 bytes for the kind of message, 4 for the GPU and 8 for a number, all
/// little-endian.
pub type Frame = [u8; 16];

impl Message {
    pub fn encode(self) -> Frame {
        let (kind, gpu, number): (u32, u32, u64) = match self {
            Self::Holds(gpu, bytes) => (1, gpu, bytes),
            Self::Needs(gpu, bytes) => (2, gpu, bytes),
            Self::Active => (3, 0, 0),
            Self::WantsLease => (4, 0, 0),
            Self::ReleasesLease(grant_id) => (5, 0, grant_id),
            Self::Granted => (6, 0, 0),
            Self::Denied => (7, 0, 0),
            Self::LeaseGranted(grant_id) => (8, 0, grant_id),
            Self::LeaseExpired => (9, 0, 0),
            Self::Frees(gpu, bytes) => (10, gpu, bytes),
        };
        (u128::from(kind) | u128::from(gpu) << 32 | u128::from(number) << 64).to_le_bytes()
    }

    pub fn decode(frame: Frame) -> Option<Self> {
        let bits = u128::from_le_bytes(frame);
        let kind = bits as u32;
        let gpu = (bits >> 32) as u32;
        let number = (bits >> 64) as u64;
        Some(match kind {
            1 => Self::Holds(gpu, number),
            2 => Self::Needs(gpu, number),
            3 => Self::Active,
            4 => Self::WantsLease,
            5 => Self::ReleasesLease(number),
            6 => Self::Granted,
            7 => Self::Denied,
            8 => Self::LeaseGranted(number),
            9 => Self::LeaseExpired,
            10 => Self::Frees(gpu, number),
            _ => return None,
        })
    }
}
