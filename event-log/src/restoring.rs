//! Telling a log that is being restored from one that is whole.

use allot_bus_schemas::Refusal;
use async_nats::jetstream::stream::RawMessageErrorKind;

use crate::{Log, stream::unreachable};

/// Each commit that a restore copies has this header, and the commit that ends the restore does
/// not. So the last commit alone says whether the log is whole.
pub const RESTORING_HEADER: &str = "Allot-Restoring";

impl Log {
    /// Whether a restore has copied the commit at this position.
    pub async fn was_written_by_restore(&self, position: u64) -> Result<bool, Refusal> {
        if position == 0 {
            return Ok(false);
        }
        match self.request_with_retries(|| self.stream.get_raw_message(position)).await {
            Ok(message) => Ok(message.headers.get(RESTORING_HEADER).is_some()),
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(false),
            Err(error) => Err(unreachable(error)),
        }
    }

    /// A half-restored log ends at some past moment. Serving from it would bring back the workloads
    /// and the logins (keys for the bus) of that moment, including those revoked since.
    pub async fn refuse_if_half_restored(&self) -> Result<(), Refusal> {
        let head = self.head().await?;
        if self.was_written_by_restore(head).await? {
            return Err(Refusal::conflict(format!(
                "the log is half restored, as far as position {head}; let the restore finish, or \
                 run it again"
            )));
        }
        Ok(())
    }
}
