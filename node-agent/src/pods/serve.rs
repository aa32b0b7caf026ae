//! Answering a request for the output of a run (one attempt of a pod): from the run's folder, or
//! from its copy on shared storage.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use allot_bus_schemas::{Output, OutputRequest, Refusal};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use super::{folder::Folder, output};
use crate::reconcile::RunKey;

/// How long a request waits for new output. The client then gets an empty answer, and asks again.
const WAIT_TIMEOUT: Duration = Duration::from_secs(1);

/// A waiting request polls the folder, at an interval that doubles between these bounds.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Returns the folder `PROJECT/WORKLOAD/RUN` for a run's output on shared storage. The names are
/// DNS labels, so they are safe in a path.
pub fn copy_in(shared: &Path, project: &str, workload: &str, key: RunKey) -> PathBuf {
    Folder::of(&shared.join(project).join(workload), key).path().to_owned()
}

pub async fn read(folder: Folder, copy: Option<PathBuf>, request: OutputRequest) -> Output {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    let mut interval = MIN_POLL_INTERVAL;
    let mut offset = request.offset;
    let mut tail = request.tail;
    loop {
        let folder = folder.clone();
        let copy = copy.clone();
        // The read is off the agent's thread, since shared storage can hang and a long tail takes
        // time.
        let result = spawn_blocking(move || read_once(&folder, copy, offset, tail)).await;
        let output = result.map_err(io::Error::other).flatten().unwrap_or_else(unreadable);
        let has_news = output.complete || !output.data.is_empty();
        if has_news || !request.wait || Instant::now() >= deadline {
            return output;
        }
        sleep(interval).await;
        interval = (interval * 2).min(MAX_POLL_INTERVAL);
        offset = output.offset;
        tail = None;
    }
}

fn unreadable(error: io::Error) -> Output {
    let message = format!("the node cannot read the output ({error}); look at its disk");
    Output { refusal: Some(Refusal::not_found(message)), complete: true, ..Output::default() }
}

fn read_once(
    folder: &Folder,
    copy: Option<PathBuf>,
    offset: u64,
    tail: Option<u32>,
) -> io::Result<Output> {
    // The end is checked before the read, or output written between the two would be missed.
    let (has_ended, path) = match copy.as_deref() {
        Some(copy) if !folder.exists() => (output::is_complete_copy(copy), copy),
        _ => (folder.ended_at().is_some(), folder.path()),
    };
    let wanted_offset = match tail {
        Some(lines) => output::start_of_tail(path, lines)?,
        None => offset,
    };
    let (offset, data) = output::read(path, wanted_offset)?;
    let mut answer = Output {
        offset,
        complete: has_ended && data.is_empty(),
        data,
        skipped_bytes: offset - wanted_offset,
        ..Output::default()
    };
    if answer.complete
        && let Some(bytes) = output::dropped_at_end(path)
    {
        answer.missing = format!("the node's disk had no room for its last {bytes} bytes");
    }
    Ok(answer)
}
