//! Asking the driver by way of a helper process, so that neither its hanging nor its crashing reaches the agent.

use std::{io, process::Stdio, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
    time::timeout,
};

use super::{
    Trouble,
    messages::{Reply, Request},
};
use crate::Helper;

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Driver(Option<Session>);

struct Session {
    _helper: Child,
    requests: ChildStdin,
    replies: Lines<BufReader<ChildStdout>>,
    /// A request has gone unanswered. The helper is left to it: one that is stuck in the kernel could not be killed.
    overdue: bool,
}

impl Driver {
    /// A new helper knows of no device until it has been asked for a survey.
    pub fn is_loaded(&self) -> bool {
        self.0.is_some()
    }

    /// After a silence, the first reply is the one that was overdue, and this request is not made.
    pub async fn ask(&mut self, request: &Request) -> Result<Reply, Trouble> {
        let failed = |error: io::Error| Trouble::Failed(error.to_string());
        let session = match &mut self.0 {
            Some(session) => session,
            None => self.0.insert(Session::start().map_err(failed)?),
        };
        let trouble = match session.exchange(request).await {
            Ok(None) => return Err(Trouble::Silent),
            Ok(Some(Reply::Absent(cause))) => Trouble::Absent(cause),
            Ok(Some(Reply::Failed(cause))) => Trouble::Failed(cause),
            Ok(Some(reply)) => return Ok(reply),
            Err(error) => failed(error),
        };
        self.0 = None;
        Err(trouble)
    }
}

impl Session {
    fn start() -> io::Result<Self> {
        let mut command = Command::from(Helper::WatchGpus.command());
        let mut helper = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        let (requests, replies) =
            helper.stdin.take().zip(helper.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self {
            _helper: helper,
            requests,
            replies: BufReader::new(replies).lines(),
            overdue: false,
        })
    }

    async fn exchange(&mut self, request: &Request) -> io::Result<Option<Reply>> {
        let patience = if self.overdue { Duration::ZERO } else { TIMEOUT };
        if !std::mem::replace(&mut self.overdue, true) {
            self.requests.write_all((serde_json::to_string(request)? + "\n").as_bytes()).await?;
        }
        let Ok(line) = timeout(patience, self.replies.next_line()).await else { return Ok(None) };
        self.overdue = false;
        Ok(Some(serde_json::from_str(
            &line?.ok_or_else(|| io::Error::other("its library crashed"))?,
        )?))
    }
}
