//! The default locations of a user's files, by the XDG base directory convention.

use std::{env, path::PathBuf};

/// The name of the administrator's configuration file in the folder of `allot up`.
pub const ADMIN_CONFIG: &str = "admin.json";

/// Returns the folder in which `allot login` saves its session.
pub fn config_folder() -> PathBuf {
    user_folder("XDG_CONFIG_HOME", ".config")
}

/// Returns the default folder of `allot up`.
pub fn data_folder() -> PathBuf {
    user_folder("XDG_DATA_HOME", ".local/share")
}

/// Returns the folder in which an agent that is not root keeps its state.
pub fn state_folder() -> PathBuf {
    user_folder("XDG_STATE_HOME", ".local/state")
}

/// Returns the folder for downloads, such as `nats-server`.
pub fn cache_folder() -> PathBuf {
    user_folder("XDG_CACHE_HOME", ".cache")
}

fn user_folder(variable: &str, default_under_home: &str) -> PathBuf {
    let base = match env::var_os(variable).map(PathBuf::from) {
        // The convention says to ignore a relative path.
        Some(path) if path.is_absolute() => path,
        // A user who has no home folder gets a path under the working directory.
        _ => env::home_dir().unwrap_or_default().join(default_under_home),
    };
    base.join("allot")
}
