//! Fetching one commit of a repository. Git talks to a server that the submitter chose, so it does not run as root.

use std::{
    fs::{self, File},
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
    time::Duration,
};

use allot_bus_schemas::{Git, credential_keys as keys};
use base64::{Engine, engine::general_purpose::STANDARD};

use super::{FILES_BYTES, command, in_memory};
use crate::{
    machine::programs::output_of,
    pods::{
        mounts::{self, FETCHER_GID},
        secrets::{credential, credential_text},
        shim::Pod,
    },
};

/// `nobody`. SSH refuses a UID that the machine has no name for.
const FETCHER_UID: u32 = 65_534;
const TIMEOUT: Duration = Duration::from_secs(3_600);

/// Fetches it into an empty folder, and returns the mount point of that.
pub async fn fetch(pod: &Pod, name: &str, git: &Git, folder: &Path) -> anyhow::Result<PathBuf> {
    let launch = &pod.launch;
    chown(folder, Some(FETCHER_UID), Some(FETCHER_GID))?;
    let point = mounts::bind(launch, name, &File::open(folder)?)?;
    let signing_in = sign_in(pod, name, git)?;
    let steps: [&[&str]; 4] = [
        &["init", "--quiet"],
        &["remote", "add", "origin", "--", &git.repository],
        &["fetch", "--quiet", "--depth=1", "--", "origin", git.wanted()],
        &["checkout", "--quiet", "--detach", "FETCH_HEAD"],
    ];
    for words in steps {
        let mut step = command(launch, "git")?;
        step.args(words)
            .current_dir(&point)
            .uid(FETCHER_UID)
            .gid(FETCHER_GID)
            .envs(signing_in.clone())
            .envs([
                ("GIT_ALLOW_PROTOCOL", "http:https:ssh:git"),
                ("GIT_TERMINAL_PROMPT", "0"),
                ("GIT_CONFIG_GLOBAL", "/dev/null"),
            ]);
        // What follows a fatal line is advice, and for SSH the cause comes before it.
        let is_telling = |line: &str| {
            !["fatal: Could not read", "Please make", "and the repo"]
                .iter()
                .any(|own| line.starts_with(own))
        };
        output_of(&mut step, TIMEOUT, is_telling).await?;
    }
    // Neither follows a link. The pod's user may be the image's, and so unknown.
    let user = launch.user();
    let owner = format!("{}:{}", user.uid.unwrap_or(0), user.gid.unwrap_or(0));
    for (program, words) in [("chmod", ["-R", "a+rwX"]), ("chown", ["-hR", &owner])] {
        output_of(command(launch, program)?.args(words).arg(&point), TIMEOUT, |_| true).await?;
    }
    Ok(point)
}

/// The variables by which git finds the credential. Only its own UID and GID together can read those.
fn sign_in(pod: &Pod, name: &str, git: &Git) -> anyhow::Result<Vec<(&'static str, String)>> {
    let (secrets, secret) = (&pod.secrets, git.password_secret.as_str());
    if secret.is_empty() {
        return Ok(Vec::new());
    }
    if !git.uses_ssh() {
        let [user, password] = git.keys().map(|key| credential_text(secrets, secret, key));
        let header =
            format!("Authorization: Basic {}", STANDARD.encode(format!("{}:{}", user?, password?)));
        let key = format!("http.{}.extraHeader", git.repository);
        return Ok(vec![
            ("GIT_CONFIG_COUNT", "1".into()),
            ("GIT_CONFIG_KEY_0", key),
            ("GIT_CONFIG_VALUE_0", header),
        ]);
    }
    let folder = in_memory(&pod.launch, &format!("{name}-keys"), FILES_BYTES, "755")?;
    // SSH takes a key only with Unix line ends, and one at its end.
    let key = credential_text(secrets, secret, keys::PRIVATE_KEY)?.replace("\r\n", "\n") + "\n";
    write_for_git(&folder.join("key"), key.as_bytes())?;
    write_for_git(
        &folder.join("hosts"),
        credential(secrets, secret, keys::KNOWN_HOSTS).unwrap_or_default(),
    )?;
    let folder = folder.display();
    let options =
        "-F /dev/null -o BatchMode=yes -o IdentitiesOnly=yes -o StrictHostKeyChecking=yes";
    Ok(vec![(
        "GIT_SSH_COMMAND",
        format!("ssh {options} -i {folder}/key -o UserKnownHostsFile={folder}/hosts"),
    )])
}

fn write_for_git(path: &Path, contents: &[u8]) -> std::io::Result<()> {
    fs::write(path, contents)?;
    fs::set_permissions(path, PermissionsExt::from_mode(0o400))?;
    chown(path, Some(FETCHER_UID), Some(FETCHER_GID))
}
