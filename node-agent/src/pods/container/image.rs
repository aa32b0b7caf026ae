//! Finding a pod's image on the node, or pulling it.

use std::{
    fs::{self, File},
    io::Write,
    os::{fd::AsRawFd, unix::fs::symlink},
    path::Path,
    time::Duration,
};

use allot_bus_schemas::{Finding, PullPolicy, codes, credential_keys as keys};
use anyhow::{Context, ensure};
use base64::{Engine as _, engine::general_purpose::STANDARD};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde_json::{Value, json};
use tokio::process::Command;

use super::image_access::ImageAccess;
use crate::{
    machine::engine::Engine,
    pods::{secrets::credential_text, shim::Pod, storage::SCRATCH},
};

const PULL_TIMEOUT: Duration = Duration::from_secs(3_600);

/// Returns the engine's description of it.
pub async fn fetch(pod: &Pod, engine: &Engine) -> anyhow::Result<Value> {
    let spec = pod.launch.spec();
    let (name, full_name) = (&spec.image, with_registry(&spec.image));
    let auths = credentials(pod)?;
    let access = ImageAccess::new(
        Path::new(&pod.launch.image_records),
        repository_of(&full_name),
        auths.clone(),
    );
    if spec.image_pull_policy() != PullPolicy::Always {
        let problem = match find_cached(engine, name).await {
            Some(image) if access.permits(&image)? => return Ok(image),
            Some(_) => "needs a pull secret that has worked for it on this node",
            None => "is not on the node",
        };
        ensure!(
            spec.image_pull_policy() != PullPolicy::Never,
            "{name} {problem}, and its pull policy is Never"
        );
    }
    pod.note(|state| {
        state.status.notice = Some(Finding::new(codes::PULLING, format!("pulling {name}"), ""))
    });
    // Saying how it is to be fetched keeps podman from reading the start of a name as another way, such as a file.
    let source = if engine.docker { full_name.clone() } else { format!("docker://{full_name}") };
    let mut pull = engine.command(&["pull", "--quiet", "--", &source]);
    let _credentials = sign_in(pod, &auths, &mut pull)?;
    access.before_pull()?;
    let pulled =
        Engine::finish(&mut pull, PULL_TIMEOUT).await.inspect_err(|_| access.record_failure());
    pulled.with_context(|| format!("cannot pull {name}"))?;
    pod.note(|state| state.status.notice = None);
    let image = engine.inspect("image", &full_name).await?;
    access.record_pull(&image)?;
    Ok(image)
}

/// Never looks by the short name, which podman matches with that of any registry, and so with any submitter's image.
async fn find_cached(engine: &Engine, name: &str) -> Option<Value> {
    let mut candidates = vec![with_registry(name)];
    if candidates[0] != name {
        candidates.push(format!("localhost/{name}"));
    }
    for candidate in candidates {
        let Ok(image) = engine.inspect("image", &candidate).await else { continue };
        // An engine may find an image by its digest alone, whatever repository is named with it.
        let names =
            ["RepoTags", "RepoDigests"].iter().filter_map(|list| image[list].as_array()).flatten();
        let mut names = names.filter_map(Value::as_str).map(with_registry);
        if names.any(|name| repository_of(&name) == repository_of(&candidate)) {
            return Some(image);
        }
    }
    None
}

/// A full name without its tag and its digest.
fn repository_of(name: &str) -> &str {
    let tagged = name.split_once('@').map_or(name, |(tagged, _)| tagged);
    match tagged.rsplit_once(':') {
        Some((repository, tag)) if !tag.contains('/') => repository,
        _ => tagged,
    }
}

/// As Docker and Kubernetes read a name.
fn with_registry(name: &str) -> String {
    match name.split_once('/') {
        // Docker Hub has several names, and each must lead to the same record of who may use an image.
        Some(("docker.io" | "index.docker.io", path)) if path.contains('/') => {
            format!("docker.io/{path}")
        }
        Some(("docker.io" | "index.docker.io", path)) => format!("docker.io/library/{path}"),
        Some((first, _)) if first == "localhost" || first.contains(['.', ':']) => name.to_owned(),
        Some(_) => format!("docker.io/{name}"),
        None => format!("docker.io/library/{name}"),
    }
}

/// The pod's pull secrets as the engines' configuration file has them. Empty if it has none.
fn credentials(pod: &Pod) -> anyhow::Result<String> {
    let mut auths = json!({});
    for secret in pod.launch.spec().image_pull_secrets.iter().rev() {
        let [url, user, password] = [keys::URL, keys::USERNAME, keys::PASSWORD]
            .map(|key| credential_text(&pod.secrets, &secret.name, key));
        let host =
            url?.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or_default();
        let is_docker_hub = host == "docker.io" || host.ends_with(".docker.io");
        auths[if is_docker_hub { "https://index.docker.io/v1/" } else { host }] =
            json!({"auth": STANDARD.encode(format!("{}:{}", user?, password?))});
    }
    Ok(if auths == json!({}) { String::new() } else { json!({"auths": auths}).to_string() })
}

/// The engine reads a file that is only in this process's memory, and lasts as long as what is returned.
fn sign_in(pod: &Pod, credentials: &str, pull: &mut Command) -> anyhow::Result<Option<File>> {
    if credentials.is_empty() {
        return Ok(None);
    }
    let mut file = File::from(memfd_create("registries", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(credentials.as_bytes())?;
    let folder = pod.folder.path().join(SCRATCH).join("registries");
    fs::create_dir_all(&folder)?;
    symlink(
        format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()),
        folder.join("config.json"),
    )?;
    pull.env("REGISTRY_AUTH_FILE", folder.join("config.json")).env("DOCKER_CONFIG", folder);
    Ok(Some(file))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_short_name_is_on_docker_hub() {
        let names = ["ubuntu:24.04", "pytorch/pytorch", "nvcr.io/nvidia/pytorch", "localhost/own"]
            .map(super::with_registry);
        assert_eq!(
            names,
            [
                "docker.io/library/ubuntu:24.04",
                "docker.io/pytorch/pytorch",
                "nvcr.io/nvidia/pytorch",
                "localhost/own"
            ]
        );
    }
}
