//! Commands for signing in, and for managing users, service accounts, roles and access rules.

pub mod check;
pub mod identity;
pub mod keys;
pub mod login;
mod prompt;
pub mod provider;
pub mod roles;
pub mod rules;
pub mod settings;
mod sso;
pub mod subjects;
