//! Giving a pod the hook library, whose source is in `hook/`, and finding out whether it loads there.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::PermissionsExt,
    process::Stdio,
    time::Duration,
};

use allot_bus_schemas::{Enforcement, Finding, Sharing, codes};
use serde_json::Value;
use tokio::{net::UnixListener, process::Command};

use super::{environment::Variables, folder::Folder, launch::Launch, mounts, shim::Pod, starter};
use crate::{machine::engine::Engine, sharing::wire};

/// Empty where there is none for the processor.
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hook"));

const NAME: &str = "libhook.so";
const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
const VARIABLE: &str = "LD_PRELOAD";
const TIMEOUT: Duration = Duration::from_secs(30);

/// A pod gives up its lease once it has had no work for this part of one.
const IDLE_DIVISOR: u32 = 5;

/// Returns whether its pool asks for it.
pub fn install(folder: &Folder, launch: &Launch) -> io::Result<bool> {
    let mode = match launch.assignment.sharing {
        None => return Ok(false),
        Some(Sharing { leases: Some(terms), .. }) => {
            format!("{} {}\n", wire::TURNS, terms.lease_ms / IDLE_DIVISOR)
        }
        Some(Sharing { swap: Some(_), .. }) => format!("{} 0\n", wire::SWAP),
        Some(_) => format!("{} 0\n", wire::LIMITS),
    };
    let terms = launch
        .assignment
        .gpus
        .iter()
        .fold(mode, |text, gpu| format!("{text}{} {}\n", gpu.uuid, gpu.limit_bytes));
    let files = [(NAME, LIBRARY), (wire::TERMS, terms.as_bytes()), (wire::LEDGER, b"")];
    files.iter().try_for_each(|(name, bytes)| starter::add_file(folder, name, bytes)).map(|()| true)
}

/// By way of a descriptor of the folder, whose path may be too long for a socket's address.
pub fn listen(run: &Folder) -> io::Result<UnixListener> {
    let folder = File::open(run.path().join(starter::FOLDER))?;
    let path = mounts::path_of(&folder).join(wire::SOCKET);
    fs::remove_file(&path).ok();
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, PermissionsExt::from_mode(0o666)).map(|()| listener)
}

pub async fn try_on_host(pod: &Pod) {
    let (mut command, user) = (Command::new(LOADER), pod.launch.user());
    if let Some(uid) = user.uid.filter(|_| pod.launch.switch_user) {
        command.uid(uid).gid(user.gid.unwrap_or(uid));
    }
    try_loading(pod, command.env_clear().stdin(Stdio::null()).kill_on_drop(true), "").await;
}

/// While its starter is waiting. Where it does not load, an image's programs might not start at all with it.
pub async fn try_in_container(pod: &Pod, engine: &Engine, container: &str, image: &Value) {
    let mut variables =
        image["Config"]["Env"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let of_image = variables.find_map(|entry| entry.strip_prefix(VARIABLE)?.strip_prefix('='));
    try_loading(
        pod,
        &mut engine.command(&["exec", container, LOADER]),
        of_image.unwrap_or_default(),
    )
    .await;
}

async fn try_loading(pod: &Pod, loader: &mut Command, of_image: &str) {
    if pod.launch.assignment.sharing.is_none() {
        return;
    }
    // These part the variable's entries, and cannot be escaped.
    let library = starter::path(pod, NAME);
    if !library.contains([' ', ':']) && Engine::finish(loader.arg(library), TIMEOUT).await.is_ok() {
        pod.beside_hook.get_or_init(|| of_image.to_owned());
        return;
    }
    pod.note(|state| {
        state.lacks_hook = true;
        if state.status.gpu_memory_enforcement() == Enforcement::Cooperative {
            state.status.set_gpu_memory_enforcement(Enforcement::Watched);
        }
    });
}

/// After the pod's own, some of which insist on being first.
pub fn preload(pod: &Pod, variables: &mut Variables) {
    if let Some(of_image) = pod.beside_hook.get() {
        let list =
            variables.entry(VARIABLE.to_owned()).or_insert_with(|| of_image.clone().into_bytes());
        list.extend(
            (!list.is_empty())
                .then_some(b':')
                .into_iter()
                .chain(starter::path(pod, NAME).into_bytes()),
        );
    }
}

/// Of a process that is ending nothing can be told.
pub fn is_missing_from(pid: i32) -> bool {
    fs::read(format!("/proc/{pid}/maps"))
        .is_ok_and(|maps| !maps.is_empty() && !String::from_utf8_lossy(&maps).contains(NAME))
}

pub fn notice_of_lack() -> Finding {
    Finding::new(
        codes::ONLY_WATCHED,
        "the library for sharing GPUs cannot load in it, so it has no cooperative limit, time slices or swap",
        "use an image that has glibc, or for a host process an agent's folder from which its user can run programs",
    )
}
