//! Answering a request for output: from the run's folder, or from its copy on shared storage.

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

const TIMEOUT: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_millis(100);

/// `PROJECT/WORKLOAD/RUN`. Those names are DNS labels.
pub fn copy_in(shared: &Path, project: &str, workload: &str, key: RunKey) -> PathBuf {
    Folder::of(&shared.join(project).join(workload), key).path().to_owned()
}

pub async fn read(folder: Folder, copy: Option<PathBuf>, request: OutputRequest) -> Output {
    let (deadline, mut pause) = (Instant::now() + TIMEOUT, FIRST_PAUSE);
    let (mut offset, mut tail) = (request.offset, request.tail);
    loop {
        let (folder, copy, lines) = (folder.clone(), copy.clone(), tail.take());
        // Off the agent's thread, since shared storage can hang, and a long tail takes time.
        let read = spawn_blocking(move || read_once(&folder, copy, offset, lines))
            .await
            .map_err(io::Error::other);
        let output = read.flatten().unwrap_or_else(|error| {
            let refusal = Refusal::not_found(format!(
                "the node cannot read the output ({error}); look at its disk"
            ));
            Output { refusal: Some(refusal), complete: true, ..Output::default() }
        });
        if output.complete || !output.data.is_empty() || !request.wait || Instant::now() >= deadline
        {
            return output;
        }
        sleep(pause).await;
        (offset, pause) = (output.offset, (pause * 2).min(MAX_PAUSE));
    }
}

fn read_once(
    folder: &Folder,
    copy: Option<PathBuf>,
    offset: u64,
    tail: Option<u32>,
) -> io::Result<Output> {
    // Whether it has ended comes first, or output written between the two looks would be missed.
    let (ended, path) = match copy.as_deref().filter(|_| !folder.exists()) {
        Some(copy) => (output::is_complete_copy(copy), copy),
        None => (folder.ended_at().is_some(), folder.path()),
    };
    let wanted = tail.map_or(Ok(offset), |lines| output::start_of_tail(path, lines))?;
    let (offset, data) = output::read(path, wanted)?;
    let complete = ended && data.is_empty();
    let missing = match if complete { output::dropped_at_end(path) } else { None } {
        Some(bytes) => format!("the node's disk had no room for its last {bytes} bytes"),
        None => String::new(),
    };
    Ok(Output {
        offset,
        data,
        complete,
        skipped_bytes: offset - wanted,
        missing,
        ..Output::default()
    })
}
