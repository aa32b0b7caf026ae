//! Signing in, and the commands for users, service accounts, roles and rules.

pub mod check;
pub mod keys;
pub mod login;
mod prompt;
pub mod provider;
pub mod roles;
pub mod rules;
pub mod settings;
mod sso;
pub mod subjects;

use crate::output::Cell;

fn joined<T: ToString>(items: &[T]) -> Cell {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ").into()
}
