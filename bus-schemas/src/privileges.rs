//! The words for what a workload may have only if its node's operator or an administrator allows it.

use crate::{HostPath, Refusal};

pub const HOST_NETWORK: &str = "host-network";
pub const HOST_IPC: &str = "host-ipc";
pub const PRIVILEGED: &str = "privileged";
/// No seccomp filter.
pub const UNCONFINED: &str = "unconfined";
/// A UID or GID of the submitter's choosing, in a container that mounts host paths.
pub const ANY_USER: &str = "any-user";

const CAPABILITY: &str = "capability:";
const NFS: &str = "nfs:";
const HOST_PATH: &str = "host-path:";
const HOST_PATH_READ: &str = "host-path-read:";

const PLAIN: [&str; 5] = [HOST_NETWORK, HOST_IPC, PRIVILEGED, UNCONFINED, ANY_USER];
const PATH_BYTES: usize = 1_024;

/// Together these cover every privilege that a node's operator can allow.
pub const ALL: [&str; 7] =
    [HOST_NETWORK, HOST_IPC, UNCONFINED, ANY_USER, "capability:ALL", "nfs:ALL", "host-path:/"];

const CAPABILITIES: &str = "AUDIT_CONTROL AUDIT_READ AUDIT_WRITE BLOCK_SUSPEND BPF CHECKPOINT_RESTORE CHOWN DAC_OVERRIDE \
    DAC_READ_SEARCH FOWNER FSETID IPC_LOCK IPC_OWNER KILL LEASE LINUX_IMMUTABLE MAC_ADMIN MAC_OVERRIDE MKNOD NET_ADMIN \
    NET_BIND_SERVICE NET_BROADCAST NET_RAW PERFMON SETFCAP SETGID SETPCAP SETUID SYSLOG SYS_ADMIN SYS_BOOT SYS_CHROOT \
    SYS_MODULE SYS_NICE SYS_PACCT SYS_PTRACE SYS_RAWIO SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG WAKE_ALARM";

/// In the one spelling that is stored: capitals, without `CAP_`.
pub fn read_capability(text: &str) -> Result<String, Refusal> {
    let name = text.trim().to_ascii_uppercase();
    let known =
        CAPABILITIES.split(' ').find(|known| *known == name.strip_prefix("CAP_").unwrap_or(&name));
    let unknown = || {
        Refusal::invalid(format!("{text:?} is not a Linux capability; give one such as IPC_LOCK"))
    };
    known.map(str::to_owned).ok_or_else(unknown)
}

/// In the one spelling that is stored: absolute, and with no empty part or dot.
pub fn read_path(text: &str) -> Result<String, Refusal> {
    let parts: Vec<_> = text.split('/').filter(|part| !["", "."].contains(part)).collect();
    if !text.starts_with('/')
        || parts.contains(&"..")
        || text.len() > PATH_BYTES
        || text.contains(char::is_control)
    {
        return Err(Refusal::invalid(format!(
            "give a path that starts with /, has no .. in it, and takes at most {PATH_BYTES} bytes on one line"
        )));
    }
    Ok(format!("/{}", parts.join("/")))
}

/// In the one spelling that is stored.
pub fn read(text: &str) -> Result<String, Refusal> {
    let (word, argument) =
        text.trim().split_at(text.trim().find(':').map_or(text.trim().len(), |colon| colon + 1));
    match word.to_ascii_lowercase().as_str() {
        word if PLAIN.contains(&word) => Ok(word.to_owned()),
        word @ (CAPABILITY | NFS) if argument.eq_ignore_ascii_case("ALL") => {
            Ok(format!("{word}ALL"))
        }
        NFS => Ok(nfs(&read_server(argument)?)),
        CAPABILITY => Ok(capability(&read_capability(argument)?)),
        word @ (HOST_PATH | HOST_PATH_READ) => Ok(format!("{word}{}", read_path(argument)?)),
        _ => Err(Refusal::invalid(format!(
            "{text:?} is not a privilege; use {}, {CAPABILITY}NAME, {NFS}SERVER, {HOST_PATH}PATH or {HOST_PATH_READ}PATH",
            PLAIN.join(", ")
        ))),
    }
}

pub fn capability(name: &str) -> String {
    format!("{CAPABILITY}{name}")
}

/// In the one spelling that is stored: a host's name in lower case, or an address, with one of IPv6 in brackets.
pub fn read_server(text: &str) -> Result<String, Refusal> {
    let inner = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let is_name = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.len() <= 253
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    if !is_name && inner.is_none_or(|address| address.parse::<std::net::Ipv6Addr>().is_err()) {
        return Err(Refusal::invalid(
            "give a host's name or its address, with one of IPv6 in brackets",
        ));
    }
    Ok(text.to_ascii_lowercase())
}

pub fn nfs(server: &str) -> String {
    format!("{NFS}{server}")
}

pub fn host_path(mount: &HostPath) -> String {
    format!(
        "{}{}",
        if mount.read_only == Some(false) { HOST_PATH } else { HOST_PATH_READ },
        mount.path
    )
}

/// The folder that the privilege is about, if it is about one.
pub fn path_of(privilege: &str) -> Option<&str> {
    privilege.strip_prefix(HOST_PATH).or_else(|| privilege.strip_prefix(HOST_PATH_READ))
}

/// Allowing a folder allows what is beneath it, and allowing writing allows reading.
pub fn covers(allowed: &str, needed: &str) -> bool {
    match path_of(allowed).zip(path_of(needed)) {
        Some((above, path)) => {
            let beneath = above == "/"
                || path
                    .strip_prefix(above)
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
            beneath && (allowed.starts_with(HOST_PATH) || needed.starts_with(HOST_PATH_READ))
        }
        None => {
            let all_of =
                |word| allowed.strip_prefix(word) == Some("ALL") && needed.starts_with(word);
            allowed == needed || all_of(CAPABILITY) || all_of(NFS)
        }
    }
}

/// The first of `needed` that none of `allowed` covers.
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
