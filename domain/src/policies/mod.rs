//! Workload policies: defaults and rules for the fields of a workload's spec.
//!
//! A scope has at most one policy for each kind of workload. A policy goes through these steps:
//!
//! 1. [`read`] flattens the nested document into [`Setting`]s, each of which is one default or one
//!    rule for one field. [`contradictions`] refuses settings that cannot all hold.
//! 2. [`set`] stores the settings as an asset of the scope.
//! 3. At each submission, [`merge`] combines the policies of the project and of every scope above
//!    it.
//! 4. [`enforce`] lays the submitted spec over the merged defaults, and lists every broken rule.
//!
//! The engine works on a spec's JSON form ([`tree`]), guided by the table of fields in
//! [`allot_bus_schemas::fields`]. Apart from a few special cases it knows no field by name, so a
//! new field of the spec can be used in policies without a change here.

mod contradictions;
mod enforce;
mod merge;
mod read;
mod set;
mod setting;
mod show;
pub(crate) mod tree;
mod values;

pub(crate) use enforce::{check_implied, enforce, refuse};
pub(crate) use merge::{Effective, Entry, name_for};
pub(crate) use read::read;
pub(crate) use set::{newly_allows_privileged, set};
use setting::Setting;
pub use show::{effective_view, view};

/// The field whose defaults may be secret. Those defaults are sealed (encrypted), and no refusal
/// shows them.
const ENVIRONMENT_VARIABLES: &str = "environmentVariables";

const PRIVILEGED: &str = "security.privileged";
