//! Privileges: what a workload may have only if an administrator, or the operator of the workload's
//! node, allows it.
//!
//! A privilege is a string, either a plain word such as `host-network` or a prefix with an argument
//! such as `host-path:/data`. The `read` functions turn what a user wrote into the one spelling
//! that is stored, so that [`covers`] can compare privileges as text.

use std::net::Ipv6Addr;

use crate::{HostPath, Refusal};

pub const HOST_NETWORK: &str = "host-network";
pub const HOST_IPC: &str = "host-ipc";
pub const PRIVILEGED: &str = "privileged";
/// The container runs without a seccomp filter.
pub const UNCONFINED: &str = "unconfined";
/// The submitter may choose the UID or GID of a container that mounts host paths.
pub const ANY_USER: &str = "any-user";

const CAPABILITY: &str = "capability:";
const NFS: &str = "nfs:";
const HOST_PATH: &str = "host-path:";
const HOST_PATH_READ: &str = "host-path-read:";

/// The privileges that take no argument.
const PLAIN: [&str; 5] = [HOST_NETWORK, HOST_IPC, PRIVILEGED, UNCONFINED, ANY_USER];

const MAX_PATH_BYTES: usize = 1_024;

/// The longest name that DNS allows.
const MAX_HOST_NAME_BYTES: usize = 253;

/// Together these cover every privilege that a node's operator can allow.
pub const ALL: [&str; 7] =
    [HOST_NETWORK, HOST_IPC, UNCONFINED, ANY_USER, "capability:ALL", "nfs:ALL", "host-path:/"];

/// The names of the Linux capabilities, separated by spaces.
const CAPABILITIES: &str = "AUDIT_CONTROL AUDIT_READ AUDIT_WRITE BLOCK_SUSPEND BPF \
    CHECKPOINT_RESTORE CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID IPC_LOCK IPC_OWNER KILL \
    LEASE LINUX_IMMUTABLE MAC_ADMIN MAC_OVERRIDE MKNOD NET_ADMIN NET_BIND_SERVICE NET_BROADCAST \
    NET_RAW PERFMON SETFCAP SETGID SETPCAP SETUID SYSLOG SYS_ADMIN SYS_BOOT SYS_CHROOT SYS_MODULE \
    SYS_NICE SYS_PACCT SYS_PTRACE SYS_RAWIO SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG WAKE_ALARM";

/// Parses a privilege, and returns its stored spelling.
pub fn read(text: &str) -> Result<String, Refusal> {
    let trimmed = text.trim();
    let (prefix, argument) = match trimmed.find(':') {
        Some(colon) => trimmed.split_at(colon + 1),
        None => (trimmed, ""),
    };
    match prefix.to_ascii_lowercase().as_str() {
        word if PLAIN.contains(&word) => Ok(word.to_owned()),
        prefix @ (CAPABILITY | NFS) if argument.eq_ignore_ascii_case("ALL") => {
            Ok(format!("{prefix}ALL"))
        }
        NFS => Ok(nfs(&read_server(argument)?)),
        CAPABILITY => Ok(capability(&read_capability(argument)?)),
        prefix @ (HOST_PATH | HOST_PATH_READ) => Ok(format!("{prefix}{}", read_path(argument)?)),
        _ => Err(Refusal::invalid(format!(
            "{text:?} is not a privilege; use {}, {CAPABILITY}NAME, {NFS}SERVER, {HOST_PATH}PATH \
             or {HOST_PATH_READ}PATH",
            PLAIN.join(", ")
        ))),
    }
}

/// Parses the name of a Linux capability. It is stored in capitals, without `CAP_`.
pub fn read_capability(text: &str) -> Result<String, Refusal> {
    let uppercase = text.trim().to_ascii_uppercase();
    let name = uppercase.strip_prefix("CAP_").unwrap_or(&uppercase);
    if !CAPABILITIES.split(' ').any(|known| known == name) {
        return Err(Refusal::invalid(format!(
            "{text:?} is not a Linux capability; give one such as IPC_LOCK"
        )));
    }
    Ok(name.to_owned())
}

/// Parses an absolute path. It is stored without empty components, and without `.` components.
pub fn read_path(text: &str) -> Result<String, Refusal> {
    let components: Vec<_> = text.split('/').filter(|part| !["", "."].contains(part)).collect();
    if !text.starts_with('/')
        || components.contains(&"..")
        || text.len() > MAX_PATH_BYTES
        || text.contains(char::is_control)
    {
        return Err(Refusal::invalid(format!(
            "give a path that starts with /, has no .. in it, and takes at most {MAX_PATH_BYTES} \
             bytes on one line"
        )));
    }
    Ok(format!("/{}", components.join("/")))
}

/// Parses a host name, an IPv4 address, or an IPv6 address in brackets. It is stored in lower case.
pub fn read_server(text: &str) -> Result<String, Refusal> {
    let is_name_or_ipv4 = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.len() <= MAX_HOST_NAME_BYTES
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    let in_brackets = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let is_ipv6 = in_brackets.is_some_and(|address| address.parse::<Ipv6Addr>().is_ok());
    if !is_name_or_ipv4 && !is_ipv6 {
        return Err(Refusal::invalid(
            "give a host's name or its address; put an IPv6 address in brackets",
        ));
    }
    Ok(text.to_ascii_lowercase())
}

/// Returns the privilege that adding this capability needs.
pub fn capability(name: &str) -> String {
    format!("{CAPABILITY}{name}")
}

/// Returns the privilege that mounting from this NFS server needs.
pub fn nfs(server: &str) -> String {
    format!("{NFS}{server}")
}

/// Returns the privilege that this mount needs. A mount is read-only unless it says otherwise.
pub fn host_path(mount: &HostPath) -> String {
    let prefix = if mount.read_only == Some(false) { HOST_PATH } else { HOST_PATH_READ };
    format!("{prefix}{}", mount.path)
}

/// Returns the folder of a host-path privilege.
pub fn path_of(privilege: &str) -> Option<&str> {
    privilege.strip_prefix(HOST_PATH).or_else(|| privilege.strip_prefix(HOST_PATH_READ))
}

/// Whether one privilege includes another. A folder includes what is beneath it, writing includes
/// reading, and `ALL` includes every capability or NFS server.
pub fn covers(allowed: &str, needed: &str) -> bool {
    if let Some(folder) = path_of(allowed)
        && let Some(path) = path_of(needed)
    {
        let is_beneath = folder == "/"
            || path
                .strip_prefix(folder)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
        let has_access = allowed.starts_with(HOST_PATH) || needed.starts_with(HOST_PATH_READ);
        return is_beneath && has_access;
    }
    let is_covered_by_all =
        |prefix| allowed.strip_prefix(prefix) == Some("ALL") && needed.starts_with(prefix);
    allowed == needed || is_covered_by_all(CAPABILITY) || is_covered_by_all(NFS)
}

/// Returns the first of `needed` that none of `allowed` covers.
pub fn first_lacking<'a>(allowed: &[String], needed: &'a [String]) -> Option<&'a String> {
    needed.iter().find(|needed| !allowed.iter().any(|allowed| covers(allowed, needed)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_covers_only_what_is_beneath_it_and_reading_does_not_cover_writing() {
        for (allowed, needed, expected) in [
            ("host-path:/data/", "host-path-read://data/./a", true),
            ("host-path:/", "host-path:/etc", true),
            ("host-path:/data", "host-path:/database", false),
            ("host-path-read:/data", "host-path:/data", false),
            ("capability:all", "capability:cap_net_admin", true),
            ("capability:ALL", "privileged", false),
        ] {
            let [allowed, needed] = [allowed, needed].map(|text| read(text).unwrap());
            assert_eq!(covers(&allowed, &needed), expected, "{allowed} {needed}");
        }
        assert!(
            ["host-path:/data/../etc", "host-path:data", "capability:FLY", "root"]
                .iter()
                .all(|text| read(text).is_err())
        );
    }
}
