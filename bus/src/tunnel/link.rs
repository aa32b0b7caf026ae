//! Running one side of a tunnel's reliable stream on the bus.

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

/// With this tick, lost data is resent in about half a second, and the link gives up on a silent
/// peer after 30 seconds.
const TICK: Duration = Duration::from_millis(200);

pub struct Link<E> {
    endpoint: E,
    segments: Subscriber,
    peer: Subject,
    pipe: DuplexStream,
}

impl<E: Endpoint> Link<E> {
    /// Subscribes to the tunnel's segments. Returns the link, and the byte stream that it carries.
    pub async fn new(
        endpoint: &E,
        id: &str,
        peer_login: &str,
    ) -> Result<(Self, DuplexStream), Refusal> {
        let subscribed = endpoint.nats().subscribe(subjects::tunnel(endpoint.login(), id)).await;
        let segments = subscribed
            .map_err(|error| Refusal::unavailable(format!("the bus refuses a tunnel ({error})")))?;
        let (pipe, stream) = duplex(2 * SEGMENT_BYTES);
        let peer = subjects::tunnel(peer_login, id).into();
        Ok((Self { endpoint: endpoint.clone(), segments, peer, pipe }, stream))
    }

    /// Carries the stream until either side closes it, the peer falls silent, or `revoked`
    /// completes.
    ///
    /// Unless the stream ends normally, `on_failure` gets the reason before the stream's reader
    /// sees the end.
    pub async fn run(
        self,
        revoked: impl Future<Output = Refusal>,
        on_failure: impl FnOnce(Refusal),
    ) {
        let Self { endpoint, mut segments, peer, pipe } = self;
        let (mut reader, mut writer) = split(pipe);
        let mut side = Side::default();
        let mut buffer = vec![0; SEGMENT_BYTES];
        let mut is_open = true;
        let mut revoked = pin!(revoked);
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let publish = async |segment: Segment| {
            // A disconnected NATS client would queue every resent copy. So the segment is dropped
            // instead, and its data is resent later.
            let nats = endpoint.nats();
            if nats.connection_state() == State::Connected {
                nats.publish(peer.clone(), segment.encode_to_vec().into()).await.ok();
            }
        };

        let failure = loop {
            tokio::select! {
                read = reader.read(&mut buffer), if is_open && side.can_send() => match read {
                    Ok(count @ 1..) => side.send(&buffer[..count]),
                    Ok(0) | Err(_) => is_open = false,
                },
                written = writer.write(side.arrived()), if !side.arrived().is_empty() => {
                    // Once nobody reads the stream, what arrives is discarded.
                    side.consume(written.unwrap_or(side.arrived().len()));
                }
                Some(message) = segments.next() => {
                    let Ok(segment) = Segment::decode(message.payload) else { continue };
                    if segment.closed {
                        if let Some(refusal) = segment.refusal {
                            on_failure(refusal);
                        }
                        return;
                    }
                    side.hear(&segment);
                }
                _ = ticks.tick() => if !side.tick() {
                    break Some(peer_is_silent());
                },
                refusal = &mut revoked => break Some(refusal),
            }
            while let Some(segment) = side.next_segment() {
                publish(segment).await;
            }
            if !is_open && side.is_all_acknowledged() {
                break None;
            }
        };
        publish(Segment { closed: true, refusal: failure.clone(), ..Segment::default() }).await;
        if let Some(refusal) = failure {
            on_failure(refusal);
        }
    }
}

fn peer_is_silent() -> Refusal {
    Refusal::unavailable(
        "the other end of the tunnel has been silent for 30 seconds; check the bus and the node",
    )
}
