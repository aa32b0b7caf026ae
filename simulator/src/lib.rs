//! Runs Allot's real rules and scheduler on a virtual clock, with no server.
//!
//! A [`Simulation`] plays a [`Scenario`], which is a list of timed steps. A scenario is either read
//! from a file, or made from a cluster's history: a [`Recorder`] extracts the steps, and
//! [`Changes`] replaces the quotas or nodes that the user wants to try. A [`Summary`] or a
//! [`Report`] gives the results.

mod agents;
mod busy_site;
mod changes;
mod node_groups;
mod recording;
mod report;
mod scenario;
mod simulation;
mod step;

pub use busy_site::BusySite;
pub use changes::Changes;
pub use recording::{Recorder, Recording};
pub use report::{Figures, Report, Summary};
pub use scenario::Scenario;
pub use simulation::{Refused, Simulation};
pub use step::{Change, Step};
