//! Giving a pod the hook library, by which it shares a GPU. The library's source is in `hook/`.
//!
//! The agent installs the library and its terms (a file with the sharing mode and memory limits)
//! before it starts the shim, the process that supervises the pod. The shim then tests whether the
//! library loads in the pod, and only if so adds it to `LD_PRELOAD`. The test matters because an
//! image's programs might not start at all with a library that cannot load.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::PermissionsExt,
    process::Stdio,
    time::Duration,
};

use allot_bus_schemas::{Enforcement, Finding, Sharing, codes};

use tokio::{net::UnixListener, process::Command};

use super::{
    container::Image, environment::Variables, folder::Folder, launch::Launch, mounts, shim::Pod,
    starter,
};
use crate::{machine::engine::Engine, sharing::wire};

/// The compiled library. It is empty on a target for which there is none.
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hook"));

const FILE_NAME: &str = "libhook.so";
const DYNAMIC_LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
const PRELOAD_VARIABLE: &str = "LD_PRELOAD";
const LOAD_TEST_TIMEOUT: Duration = Duration::from_secs(30);

/// A pod gives up its lease (its time slice) once it has been idle for the lease's length divided
/// by this.
const IDLE_DIVISOR: u32 = 5;

/// Installs the library and its files if the pod's pool asks for it, and returns whether it did.
pub fn install(folder: &Folder, launch: &Launch) -> io::Result<bool> {
    // The first line of the terms has the mode and the idle timeout in milliseconds. Each further
    // line has a GPU and the pod's memory limit on it.
    let mut terms = match launch.assignment.sharing {
        None => return Ok(false),
        Some(Sharing { leases: Some(leases), .. }) => {
            format!("{} {}\n", wire::TURNS, leases.lease_ms / IDLE_DIVISOR)
        }
        Some(Sharing { swap: Some(_), .. }) => format!("{} 0\n", wire::SWAP),
        Some(_) => format!("{} 0\n", wire::LIMITS),
    };
    for gpu in &launch.assignment.gpus {
        terms += &format!("{} {}\n", gpu.uuid, gpu.limit_bytes);
    }
    starter::add_file(folder, FILE_NAME, LIBRARY)?;
    starter::add_file(folder, wire::TERMS, terms.as_bytes())?;
    starter::add_file(folder, wire::LEDGER, b"")?;
    Ok(true)
}

/// Opens the socket on which the library in the pod's processes reaches the agent.
pub fn listen(run: &Folder) -> io::Result<UnixListener> {
    // The folder's own path may be too long for a socket's address.
    let folder = File::open(run.path().join(starter::FOLDER))?;
    let path = mounts::path_of(&folder).join(wire::SOCKET);
    // An earlier agent may have left its socket behind.
    fs::remove_file(&path).ok();
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(&path, PermissionsExt::from_mode(0o666))?;
    Ok(listener)
}

/// Tests whether the library loads for a host process of the pod's user.
pub async fn try_on_host(pod: &Pod) {
    let mut loader = Command::new(DYNAMIC_LOADER);
    loader.env_clear().stdin(Stdio::null()).kill_on_drop(true);
    let user = pod.launch.user();
    if pod.launch.switch_user
        && let Some(uid) = user.uid
    {
        loader.uid(uid).gid(user.gid.unwrap_or(uid));
    }
    try_loading(pod, &mut loader, "").await;
}

/// Tests whether the library loads in a container that has not yet started the pod's own program.
pub async fn try_in_container(pod: &Pod, engine: &Engine, container: &str, image: &Image) {
    let image_preload = image.variable(PRELOAD_VARIABLE).unwrap_or_default();
    let mut loader = engine.command(&["exec", container, DYNAMIC_LOADER]);
    try_loading(pod, &mut loader, image_preload).await;
}

/// Has the dynamic loader run the library as a program, and records the result.
async fn try_loading(pod: &Pod, loader: &mut Command, image_preload: &str) {
    if pod.launch.assignment.sharing.is_none() {
        return;
    }
    let library = starter::path(pod, FILE_NAME);
    // Spaces and colons separate the entries of `LD_PRELOAD`, and cannot be escaped.
    let can_be_listed = !library.contains([' ', ':']);
    if can_be_listed && Engine::finish(loader.arg(library), LOAD_TEST_TIMEOUT).await.is_ok() {
        pod.image_preload.get_or_init(|| image_preload.to_owned());
        return;
    }
    pod.update_best_effort(|state| {
        state.lacks_hook = true;
        if state.status.gpu_memory_enforcement() == Enforcement::Cooperative {
            state.status.set_gpu_memory_enforcement(Enforcement::Watched);
        }
    });
}

/// Adds the library to `LD_PRELOAD`, if it is known to load. It goes after the pod's own libraries,
/// some of which insist on being first.
pub fn preload(pod: &Pod, variables: &mut Variables) {
    let Some(image_preload) = pod.image_preload.get() else { return };
    let libraries = variables
        .entry(PRELOAD_VARIABLE.to_owned())
        .or_insert_with(|| image_preload.clone().into_bytes());
    if !libraries.is_empty() {
        libraries.push(b':');
    }
    libraries.extend(starter::path(pod, FILE_NAME).into_bytes());
}

/// Returns whether a process certainly runs without the library. A process that is ending has no
/// mappings, so nothing can be told about it.
pub fn is_missing_from(pid: i32) -> bool {
    fs::read(format!("/proc/{pid}/maps"))
        .is_ok_and(|maps| !maps.is_empty() && !String::from_utf8_lossy(&maps).contains(FILE_NAME))
}

pub fn not_loaded_notice() -> Finding {
    Finding::new(
        codes::ONLY_WATCHED,
        "the library for sharing GPUs cannot load in it, so it has no cooperative limit, time \
         slices or swap",
        "use an image that has glibc, or for a host process an agent's folder from which its user \
         can run programs",
    )
}
