//! What the agent and the library agree on. Both compile this file.
//!
//! A pod keeps its library when the agent is upgraded, so no number here may change its meaning. Each side passes over a
//! message that it does not know.

/// The files beside the library. The terms are lines of a word and a number: one for the mode, and one for each GPU, with
/// its UUID and the pod's limit in bytes.
pub const TERMS: &str = "gpu-terms";
pub const LEDGER: &str = "gpu-ledger";
pub const SOCKET: &str = "gpu-socket";

/// The modes. The number after the second is the milliseconds without work after which a turn is given up.
pub const LIMITS: &str = "limits";
pub const TURNS: &str = "turns";
pub const SWAP: &str = "swap";

/// A GPU is named by its place in the terms. Amounts are bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// From a process. This is all that it has, when it connects.
    Holds(u32, u64),
    /// So much more. It waits for `Room` or `NoRoom`.
    Needs(u32, u64),
    Frees(u32, u64),
    /// It has called the driver since it last said so.
    Active,
    WantsTurn,
    /// All that it launched in the turn of this number has run.
    Yields(u64),

    /// From the agent.
    Room,
    NoRoom,
    Turn(u64),
    TurnIsOver,
}

pub type Frame = [u8; 16];

impl Message {
    pub fn encode(self) -> Frame {
        let (kind, gpu, number): (u32, _, _) = match self {
            Self::Holds(gpu, bytes) => (1, gpu, bytes),
            Self::Needs(gpu, bytes) => (2, gpu, bytes),
            Self::Active => (3, 0, 0),
            Self::WantsTurn => (4, 0, 0),
            Self::Yields(turn) => (5, 0, turn),
            Self::Room => (6, 0, 0),
            Self::NoRoom => (7, 0, 0),
            Self::Turn(turn) => (8, 0, turn),
            Self::TurnIsOver => (9, 0, 0),
            Self::Frees(gpu, bytes) => (10, gpu, bytes),
        };
        (u128::from(kind) | u128::from(gpu) << 32 | u128::from(number) << 64).to_le_bytes()
    }

    pub fn decode(frame: Frame) -> Option<Self> {
        let whole = u128::from_le_bytes(frame);
        let (gpu, number) = ((whole >> 32) as u32, (whole >> 64) as u64);
        Some(match whole as u32 {
            1 => Self::Holds(gpu, number),
            2 => Self::Needs(gpu, number),
            3 => Self::Active,
            4 => Self::WantsTurn,
            5 => Self::Yields(number),
            6 => Self::Room,
            7 => Self::NoRoom,
            8 => Self::Turn(number),
            9 => Self::TurnIsOver,
            10 => Self::Frees(gpu, number),
            _ => return None,
        })
    }
}
