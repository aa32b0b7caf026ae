//! Runs one side of a tunnel's reliable stream on the bus.

use std::{pin::pin, time::Duration};

use allot_bus_schemas::{Refusal, Segment, subjects};
use async_nats::{Subject, Subscriber, connection::State};
use futures_util::StreamExt;
use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex, split},
    time::{MissedTickBehavior, interval},
};

use super::{
    Endpoint,
    segments::{SEGMENT_BYTES, Side},
};

/// So a loss is mended within about half a second, and a side that is silent for 30 seconds is given up.
const TICK: Duration = Duration::from_millis(200);

pub struct Link<E> {
    client: E,
    segments: Subscriber,
    other: Subject,
    pipe: DuplexStream,
}

impl<E: Endpoint> Link<E> {
    /// With the stream that it carries.
    pub async fn new(
        client: &E,
        id: &str,
        other_login: &str,
    ) -> Result<(Self, DuplexStream), Refusal> {
        let segments = client.nats().subscribe(subjects::tunnel(client.login(), id)).await;
        let segments = segments
            .map_err(|error| Refusal::unavailable(format!("the bus refuses a tunnel ({error})")))?;
        let (pipe, theirs) = duplex(2 * SEGMENT_BYTES);
        Ok((
            Self {
                client: client.clone(),
                segments,
                other: subjects::tunnel(other_login, id).into(),
                pipe,
            },
            theirs,
        ))
    }

    /// `failed` is told why, before the stream ends, unless it ends as it should.
    pub async fn run(self, revoked: impl Future<Output = Refusal>, failed: impl FnOnce(Refusal)) {
        let Self { client, mut segments, other, pipe } = self;
        let ((mut reader, mut writer), mut side) = (split(pipe), Side::default());
        let (mut buffer, mut is_open, mut revoked, mut ticks) =
            (vec![0; SEGMENT_BYTES], true, pin!(revoked), interval(TICK));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // While it is disconnected the client would queue all the copies.
        let publish = async |segment: Segment| {
            if client.nats().connection_state() == State::Connected {
                client.nats().publish(other.clone(), segment.encode_to_vec().into()).await.ok();
            }
        };
        let refusal = loop {
            tokio::select! {
                read = reader.read(&mut buffer), if is_open && side.has_room() => match read {
                    Ok(count @ 1..) => side.send(&buffer[..count]),
                    _ => is_open = false,
                },
                written = writer.write(side.arrived()), if !side.arrived().is_empty() => {
                    side.take(written.unwrap_or(side.arrived().len()));
                }
                Some(message) = segments.next() => match Segment::decode(message.payload).unwrap_or_default() {
                    Segment { closed: true, refusal, .. } => return refusal.map_or((), failed),
                    segment => side.hear(&segment),
                },
                _ = ticks.tick() => if !side.tick() {
                    break Some(Refusal::unavailable("the other end of the tunnel has been silent for 30 seconds; check the bus and the node"));
                },
                refusal = &mut revoked => break Some(refusal),
            }
            while let Some(segment) = side.next_segment() {
                publish(segment).await;
            }
            if !is_open && side.is_confirmed() {
                break None;
            }
        };
        publish(Segment { closed: true, refusal: refusal.clone(), ..Segment::default() }).await;
        if let Some(refusal) = refusal {
            failed(refusal);
        }
    }
}
