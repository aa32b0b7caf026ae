//! Where a user's files are by default.

use std::{env, path::PathBuf};

/// The administrator's configuration, in the folder of `allot up`.
pub const ADMIN_CONFIG: &str = "admin.json";

/// One of the user's folders, by the XDG convention.
pub fn user_folder(variable: &str, under_home: &str) -> PathBuf {
    let stated = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    stated.unwrap_or_else(|| env::home_dir().unwrap_or_default().join(under_home)).join("allot")
}

/// That of `allot up`.
pub fn data_folder() -> PathBuf {
    user_folder("XDG_DATA_HOME", ".local/share")
}
