//! The files that a pod keeps from one attempt to the next: its working directory, its upload and
//! its home.
//!
//! They live in one [`FilesFolder`], whose name is the same in every attempt. That folder is on a
//! shared storage class if the node has one, and otherwise on the node's disk. Before an attempt
//! starts, [`take_over`] finds the folder of the previous attempt, or fetches it from the node that
//! has it. When neither is possible the attempt starts afresh, and says why. [`serve`] is the other
//! end of such a move, and of `allot cp`. [`retention`] deletes what is no longer kept.
//!
//! Each folder records the range of attempts that have used it. So a stale copy is never taken for
//! the current one, and a folder that was never copied to another node is set aside rather than
//! overwritten.
//!
//! What is inside a folder belongs to the pod, which may have left links there. The agent therefore
//! changes it only through a [`worker`] process that is confined to the folder.

mod folder;
pub mod retention;
pub mod serve;
mod store;
pub mod take_over;
pub mod uploads;
pub mod usage;
pub mod worker;

pub use folder::{FilesFolder, Mounts, Part};
pub use store::{Store, shared_root};
