//! The time of the last backup. `allot backup` records it on the bus, for the alert on stale
//! backups.

use allot_bus::clock::wall_clock;
use allot_domain::Time;
use async_nats::jetstream::stream::{Config, LastRawMessageErrorKind};

use crate::{Log, stream::is_stream_not_found};

const STREAM: &str = "ALLOT_BACKUPS";
const SUBJECT: &str = "allot.backup";

pub async fn record(log: &Log) -> anyhow::Result<()> {
    let config = Config {
        name: STREAM.into(),
        subjects: vec![SUBJECT.into()],
        max_messages: 1,
        num_replicas: log.replicas,
        ..Config::default()
    };
    log.jetstream.get_or_create_stream(config).await?;
    log.jetstream.publish(SUBJECT, wall_clock().to_string().into()).await?.await?;
    Ok(())
}

pub async fn read(log: &Log) -> anyhow::Result<Option<Time>> {
    let stream = match log.jetstream.get_stream(STREAM).await {
        Err(error) if is_stream_not_found(&error) => return Ok(None),
        stream => stream?,
    };
    match stream.get_last_raw_message_by_subject(SUBJECT).await {
        Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(None),
        message => Ok(Some(str::from_utf8(&message?.payload)?.parse()?)),
    }
}
