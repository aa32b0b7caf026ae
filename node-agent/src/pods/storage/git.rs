//! Fetching one commit of a repository. Git talks to a server that the submitter chose, so it does
//! not run as root.

use std::{
    fs::{self, File},
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
    time::Duration,
};

use allot_bus_schemas::{Git, credential_keys as keys};
use base64::{Engine, engine::general_purpose::STANDARD};

use super::{SECRET_TMPFS_BYTES, mount_tmpfs, tool_command};
use crate::{
    machine::programs::output_of,
    pods::{
        mounts::{self, FETCHER_GID},
        secrets::{credential, credential_text},
        shim::Pod,
    },
};

/// Git runs as `nobody`, because SSH refuses a UID for which the machine has no name.
const FETCHER_UID: u32 = 65_534;
const TIMEOUT: Duration = Duration::from_secs(3_600);

/// Fetches the commit into an empty folder, and returns that folder's mount point.
pub async fn fetch(pod: &Pod, name: &str, git: &Git, folder: &Path) -> anyhow::Result<PathBuf> {
    let launch = &pod.launch;
    chown(folder, Some(FETCHER_UID), Some(FETCHER_GID))?;
    let point = mounts::bind(launch, name, &File::open(folder)?)?;
    let credentials = credential_variables(pod, name, git)?;
    let steps: [&[&str]; 4] = [
        &["init", "--quiet"],
        &["remote", "add", "origin", "--", &git.repository],
        &["fetch", "--quiet", "--depth=1", "--", "origin", git.wanted()],
        &["checkout", "--quiet", "--detach", "FETCH_HEAD"],
    ];
    for args in steps {
        let mut command = tool_command(launch, "git")?;
        command
            .args(args)
            .current_dir(&point)
            .uid(FETCHER_UID)
            .gid(FETCHER_GID)
            .envs(credentials.clone())
            .env("GIT_ALLOW_PROTOCOL", "http:https:ssh:git")
            .env("GIT_TERMINAL_PROMPT", "0")
            .env("GIT_CONFIG_GLOBAL", "/dev/null");
        output_of(&mut command, TIMEOUT, names_cause).await?;
    }
    // Every user may read and write the files, because the pod may run as its image's user, whose
    // UID is not known here. Neither `chmod` nor `chown` follows a symbolic link in the checkout.
    let user = launch.user();
    let owner = format!("{}:{}", user.uid.unwrap_or(0), user.gid.unwrap_or(0));
    for (program, args) in [("chmod", ["-R", "a+rwX"]), ("chown", ["-hR", &owner])] {
        output_of(tool_command(launch, program)?.args(args).arg(&point), TIMEOUT, |_| true).await?;
    }
    Ok(point)
}

/// Returns whether a line of git's errors is worth showing. When SSH fails, git follows the cause
/// with general advice.
fn names_cause(line: &str) -> bool {
    let advice = ["fatal: Could not read", "Please make", "and the repo"];
    !advice.iter().any(|start| line.starts_with(start))
}

type Variables = Vec<(&'static str, String)>;

/// Returns the variables by which git finds its credential. Besides root, only a process with both
/// the fetcher's UID and its GID can read them.
fn credential_variables(pod: &Pod, name: &str, git: &Git) -> anyhow::Result<Variables> {
    if git.password_secret.is_empty() {
        Ok(Vec::new())
    } else if git.uses_ssh() {
        ssh_variables(pod, name, &git.password_secret)
    } else {
        http_variables(pod, git)
    }
}

fn http_variables(pod: &Pod, git: &Git) -> anyhow::Result<Variables> {
    let [user, password] =
        git.keys().map(|key| credential_text(&pod.secrets, &git.password_secret, key));
    let encoded = STANDARD.encode(format!("{}:{}", user?, password?));
    Ok(vec![
        ("GIT_CONFIG_COUNT", "1".into()),
        ("GIT_CONFIG_KEY_0", format!("http.{}.extraHeader", git.repository)),
        ("GIT_CONFIG_VALUE_0", format!("Authorization: Basic {encoded}")),
    ])
}

fn ssh_variables(pod: &Pod, name: &str, secret: &str) -> anyhow::Result<Variables> {
    let folder = mount_tmpfs(&pod.launch, &format!("{name}-keys"), SECRET_TMPFS_BYTES, 0o755)?;
    // SSH accepts a key only if every line, including the last, has a Unix line end.
    let key = credential_text(&pod.secrets, secret, keys::PRIVATE_KEY)?;
    let key = key.replace("\r\n", "\n") + "\n";
    write_for_git(&folder.join("key"), key.as_bytes())?;
    // If the secret lists no hosts, SSH goes by the node's own list.
    let known_hosts = credential(&pod.secrets, secret, keys::KNOWN_HOSTS).unwrap_or_default();
    write_for_git(&folder.join("hosts"), known_hosts)?;

    let folder = folder.display();
    let ssh = format!(
        "ssh -F /dev/null -o BatchMode=yes -o IdentitiesOnly=yes -o StrictHostKeyChecking=yes \
         -i {folder}/key -o UserKnownHostsFile={folder}/hosts"
    );
    Ok(vec![("GIT_SSH_COMMAND", ssh)])
}

fn write_for_git(path: &Path, contents: &[u8]) -> std::io::Result<()> {
    fs::write(path, contents)?;
    fs::set_permissions(path, PermissionsExt::from_mode(0o400))?;
    chown(path, Some(FETCHER_UID), Some(FETCHER_GID))
}
