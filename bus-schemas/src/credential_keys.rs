//! The keys in a stored credential that Allot itself reads.

pub const URL: &str = "url";
pub const USERNAME: &str = "username";
pub const PASSWORD: &str = "password";
pub const ACCESS_KEY_ID: &str = "accessKeyId";
pub const SECRET_ACCESS_KEY: &str = "secretAccessKey";
pub const PRIVATE_KEY: &str = "privateKey";
pub const KNOWN_HOSTS: &str = "knownHosts";
