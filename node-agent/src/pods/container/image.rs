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

/// The key under which the engines look up Docker Hub's credentials.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

/// The engine's description of an image. Any part of its configuration may be absent.
pub struct Image(Value);

impl Image {
    pub fn id(&self) -> anyhow::Result<&str> {
        self.0["Id"].as_str().context("the image has no id")
    }

    /// Returns the name or the UID of the image's user, without the group. It is empty if the image
    /// names none.
    pub fn user(&self) -> &str {
        let user_and_group = self.config_text("User");
        user_and_group.split_once(':').map_or(user_and_group, |(user, _)| user)
    }

    pub fn working_dir(&self) -> &str {
        self.config_text("WorkingDir")
    }

    pub fn entrypoint(&self) -> Vec<String> {
        self.config_list("Entrypoint").map(str::to_owned).collect()
    }

    pub fn default_args(&self) -> Vec<String> {
        self.config_list("Cmd").map(str::to_owned).collect()
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.config_list("Env").find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    fn config_text(&self, key: &str) -> &str {
        self.0["Config"][key].as_str().unwrap_or_default()
    }

    fn config_list(&self, key: &str) -> impl Iterator<Item = &str> {
        strings_in(&self.0["Config"][key])
    }
}

fn strings_in(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// Returns the pod's image, and pulls it first if the pull policy or [`ImageAccess`] requires that.
pub async fn fetch(pod: &Pod, engine: &Engine) -> anyhow::Result<Image> {
    let spec = pod.launch.spec();
    let name = &spec.image;
    let full_name = with_registry(name);
    let credentials = credentials(pod)?;
    let records = Path::new(&pod.launch.image_records);
    let access = ImageAccess::new(records, repository_of(&full_name), credentials.clone());
    if spec.image_pull_policy() != PullPolicy::Always {
        let problem = match find_cached(engine, name).await {
            Some(image) if access.permits(&image)? => return Ok(Image(image)),
            Some(_) => "needs a pull secret that has worked for it on this node",
            None => "is not on the node",
        };
        ensure!(
            spec.image_pull_policy() != PullPolicy::Never,
            "{name} {problem}, and its pull policy is Never"
        );
    }

    let notice = Finding::new(codes::PULLING, format!("pulling {name}"), "");
    pod.update_best_effort(|state| state.status.notice = Some(notice));
    // Naming the transport keeps podman from reading the start of the image's name as another
    // transport, such as `dir:`.
    let source = if engine.docker { full_name.clone() } else { format!("docker://{full_name}") };
    let mut pull = engine.command(&["pull", "--quiet", "--", &source]);
    let _credentials_file = pass_credentials(pod, &credentials, &mut pull)?;
    access.before_pull()?;
    if let Err(error) = Engine::finish(&mut pull, PULL_TIMEOUT).await {
        access.record_failure();
        return Err(error.context(format!("cannot pull {name}")));
    }
    pod.update_best_effort(|state| state.status.notice = None);

    let image = engine.inspect("image", &full_name).await?;
    access.record_pull(&image)?;
    Ok(Image(image))
}

/// Looks for an image on the node. The lookup never uses a short name, which podman would match in
/// any registry, and so could resolve to any submitter's image.
async fn find_cached(engine: &Engine, name: &str) -> Option<Value> {
    let mut candidates = vec![with_registry(name)];
    if candidates[0] != name {
        // This is what podman calls an image that was built or loaded on the node.
        candidates.push(format!("localhost/{name}"));
    }
    for candidate in candidates {
        let Ok(image) = engine.inspect("image", &candidate).await else { continue };
        // An engine may find an image by its digest alone, whatever repository is named with it.
        let is_in_repository = strings_in(&image["RepoTags"])
            .chain(strings_in(&image["RepoDigests"]))
            .any(|name| repository_of(&with_registry(name)) == repository_of(&candidate));
        if is_in_repository {
            return Some(image);
        }
    }
    None
}

/// Returns a full name without its tag and its digest.
fn repository_of(name: &str) -> &str {
    let tagged = name.split_once('@').map_or(name, |(tagged, _)| tagged);
    match tagged.rsplit_once(':') {
        Some((repository, tag)) if !tag.contains('/') => repository,
        _ => tagged,
    }
}

/// Expands a short name as Docker and Kubernetes do.
fn with_registry(name: &str) -> String {
    match name.split_once('/') {
        // Docker Hub has several names, and each must lead to the same record of who may use an
        // image.
        Some(("docker.io" | "index.docker.io", path)) if path.contains('/') => {
            format!("docker.io/{path}")
        }
        Some(("docker.io" | "index.docker.io", path)) => format!("docker.io/library/{path}"),
        Some((first, _)) if first == "localhost" || first.contains(['.', ':']) => name.to_owned(),
        Some(_) => format!("docker.io/{name}"),
        None => format!("docker.io/library/{name}"),
    }
}

/// Returns the pod's pull secrets in the format of the engines' `config.json`, or an empty string
/// if it has none.
fn credentials(pod: &Pod) -> anyhow::Result<String> {
    let pull_secrets = pod.launch.spec().image_pull_secrets;
    if pull_secrets.is_empty() {
        return Ok(String::new());
    }
    let mut auths = json!({});
    // Going backwards lets the first secret for a registry win.
    for secret in pull_secrets.iter().rev() {
        let value = |key| credential_text(&pod.secrets, &secret.name, key);
        let registry = registry_key(value(keys::URL)?);
        let user_and_password = format!("{}:{}", value(keys::USERNAME)?, value(keys::PASSWORD)?);
        auths[registry] = json!({"auth": STANDARD.encode(user_and_password)});
    }
    Ok(json!({"auths": auths}).to_string())
}

/// Returns the key under which the engines look up the credentials for a registry's URL.
fn registry_key(url: &str) -> &str {
    let without_scheme = url.rsplit_once("://").map_or(url, |(_, rest)| rest);
    let host = without_scheme.split_once('/').map_or(without_scheme, |(host, _)| host);
    if host == "docker.io" || host.ends_with(".docker.io") { DOCKER_HUB_KEY } else { host }
}

/// Points the pull command at the credentials. They are in a file that exists only in this
/// process's memory, for as long as the returned handle is open.
fn pass_credentials(
    pod: &Pod,
    credentials: &str,
    pull: &mut Command,
) -> anyhow::Result<Option<File>> {
    if credentials.is_empty() {
        return Ok(None);
    }
    let mut file = File::from(memfd_create("registries", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(credentials.as_bytes())?;
    let folder = pod.folder.path().join(SCRATCH).join("registries");
    fs::create_dir_all(&folder)?;
    let config = folder.join("config.json");
    symlink(format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()), &config)?;
    pull.env("REGISTRY_AUTH_FILE", config).env("DOCKER_CONFIG", folder);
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
