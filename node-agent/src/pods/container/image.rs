//! Finding a pod's image on the node, or pulling it.

use std::{
    fs::{self, File},
    io::Write,
    os::{fd::AsRawFd, unix::fs::symlink},
    time::Duration,
};

use allot_bus_schemas::{Finding, PullPolicy, codes, credential_keys as keys};
use anyhow::Context;
use base64::{Engine as _, engine::general_purpose::STANDARD};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    machine::engine::Engine,
    pods::{secrets::credential_text, shepherd::Pod, storage::SCRATCH},
};

const PULL_PATIENCE: Duration = Duration::from_secs(3_600);

/// Returns the engine's description of it.
pub async fn fetch(pod: &Pod, engine: &Engine) -> anyhow::Result<Value> {
    let spec = pod.launch.spec();
    let (name, full_name) = (&spec.image, with_registry(&spec.image));
    if spec.image_pull_policy() != PullPolicy::Always {
        // Never by the short name, which podman matches with that of any registry, and so with any submitter's image.
        let mut found = engine.inspect("image", &full_name).await;
        if found.is_err() && *name != full_name {
            found = engine.inspect("image", &format!("localhost/{name}")).await;
        }
        match found {
            Ok(image) => return Ok(image),
            Err(error) if spec.image_pull_policy() == PullPolicy::Never => {
                return Err(error.context(format!("{name} is not on the node, and its pull policy is Never")));
            }
            Err(_) => {}
        }
    }
    pod.note(|state| state.status.notice = Some(Finding::new(codes::PULLING, format!("pulling {name}"), "")));
    // Saying how it is to be fetched keeps podman from reading the start of a name as another way, such as a file.
    let source = if engine.docker { full_name.clone() } else { format!("docker://{full_name}") };
    let mut pull = engine.command(&["pull", "--quiet", "--", &source]);
    let _credentials = sign_in(pod, &mut pull)?;
    Engine::finish(&mut pull, PULL_PATIENCE).await.with_context(|| format!("cannot pull {name}"))?;
    pod.note(|state| state.status.notice = None);
    engine.inspect("image", &full_name).await
}

/// As Docker and Kubernetes read a name.
fn with_registry(name: &str) -> String {
    match name.split_once('/') {
        Some((first, _)) if first == "localhost" || first.contains(['.', ':']) => name.to_owned(),
        Some(_) => format!("docker.io/{name}"),
        None => format!("docker.io/library/{name}"),
    }
}

/// The engine reads a file that is only in this process's memory, and lasts as long as what is returned.
fn sign_in(pod: &Pod, pull: &mut Command) -> anyhow::Result<Option<File>> {
    let mut auths = json!({});
    for secret in pod.launch.spec().image_pull_secrets.iter().rev() {
        let [url, user, password] =
            [keys::URL, keys::USERNAME, keys::PASSWORD].map(|key| credential_text(&pod.secrets, &secret.name, key));
        let host = url?.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or_default();
        let is_docker_hub = host == "docker.io" || host.ends_with(".docker.io");
        auths[if is_docker_hub { "https://index.docker.io/v1/" } else { host }] =
            json!({"auth": STANDARD.encode(format!("{}:{}", user?, password?))});
    }
    if auths == json!({}) {
        return Ok(None);
    }
    let mut file = File::from(memfd_create("registries", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(json!({"auths": auths}).to_string().as_bytes())?;
    let folder = pod.folder.path().join(SCRATCH).join("registries");
    fs::create_dir_all(&folder)?;
    symlink(format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()), folder.join("config.json"))?;
    pull.env("REGISTRY_AUTH_FILE", folder.join("config.json")).env("DOCKER_CONFIG", folder);
    Ok(Some(file))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_short_name_is_on_docker_hub() {
        let names =
            ["ubuntu:24.04", "pytorch/pytorch", "nvcr.io/nvidia/pytorch", "localhost/own"].map(super::with_registry);
        assert_eq!(
            names,
            ["docker.io/library/ubuntu:24.04", "docker.io/pytorch/pytorch", "nvcr.io/nvidia/pytorch", "localhost/own"]
        );
    }
}
