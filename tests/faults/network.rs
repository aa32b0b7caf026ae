//! The virtual clock, the hosts, and the messages on their way between them.

use std::{collections::BTreeMap, fmt, ops::Range, time::Duration};

use allot_bus_schemas::{Answer, Command, HeartbeatReply, Placements, Reply};
use allot_domain::Time;
use allot_event_log::append::{StreamAnswer, StreamRequest};
use fastrand::Rng;
use serde_json::json;

pub const CONTROLS: usize = 2;
pub const PROJECTIONS: usize = 2;
pub const NODES: usize = 3;

pub const SECOND: Time = 1_000;
pub const NEVER: Time = Time::MAX;

/// What a correct wall clock shows when a simulation begins.
const FIRST_DATE: Time = 1_800_000_000_000;

pub fn millis(duration: Duration) -> Time {
    duration.as_millis() as Time
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Stream,
    Users,
    Control(usize),
    Projections(usize),
    Node(usize),
}

impl Address {
    pub fn all() -> impl Iterator<Item = Self> {
        ([Self::Stream, Self::Users].into_iter())
            .chain((0..CONTROLS).map(Self::Control))
            .chain((0..PROJECTIONS).map(Self::Projections))
            .chain((0..NODES).map(Self::Node))
    }

    /// Returns this host's index in [`Network::hosts`].
    fn place(self) -> usize {
        match self {
            Self::Stream => 0,
            Self::Users => 1,
            Self::Control(number) => 2 + number,
            Self::Projections(number) => 2 + CONTROLS + number,
            Self::Node(number) => 2 + CONTROLS + PROJECTIONS + number,
        }
    }

    /// Returns this host's identity on the bus, a string that is shaped like a public key.
    pub fn login(self) -> String {
        format!("U{}", char::from(b'A' + self.place() as u8).to_string().repeat(55))
    }
}

#[derive(Clone)]
pub enum Message {
    Command(Command),
    Reply(Reply),
    Heartbeat,
    HeartbeatReply(HeartbeatReply),
    GetAssignments,
    Assignments(Box<Answer>),
    Placements(Placements),
    ToStream(StreamRequest),
    FromStream(StreamAnswer),
    /// A reader opens a consumer at this position in the log. The consumer's deliveries carry this
    /// request's inbox number.
    OpenConsumer(u64),
    /// `number` counts the consumer's deliveries from 1.
    Delivery {
        position: u64,
        number: u64,
    },
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Command(command) => write!(f, "command {}", json!(command)),
            Self::Reply(reply) => write!(f, "reply {}", json!(reply)),
            Self::Heartbeat => write!(f, "heartbeat"),
            Self::HeartbeatReply(reply) => write!(f, "heartbeat's reply {}", json!(reply)),
            Self::GetAssignments => write!(f, "which pods?"),
            Self::Assignments(answer) => write!(f, "whole set {}", json!(answer)),
            Self::Placements(change) => write!(f, "change {}", json!(change)),
            Self::ToStream(StreamRequest::Publish { position, .. }) => {
                write!(f, "publish {position}")
            }
            Self::ToStream(request) => write!(f, "{request:?}"),
            Self::FromStream(StreamAnswer::Commit(_)) => write!(f, "the commit"),
            Self::FromStream(answer) => write!(f, "{answer:?}"),
            Self::OpenConsumer(position) => write!(f, "open a consumer at {position}"),
            Self::Delivery { position, .. } => write!(f, "delivery of {position}"),
        }
    }
}

#[derive(Clone)]
pub struct Envelope {
    pub from: Address,
    pub to: Address,
    /// Matches an answer to its request. Each try of a request has a new number, which the answer
    /// repeats.
    pub inbox: u64,
    pub message: Message,
}

pub struct Host {
    pub address: Address,
    /// When the host's process next has something to do by itself.
    pub due_at: Time,
    pub frozen_until: Time,
    pub cut_off_until: Time,
    /// Whether messages wait in a socket's buffer while the host is cut off, instead of being lost.
    pub buffers: bool,
    pub clock_error: Time,
    pub clock_wrong_until: Time,
}

/// The percentage of messages that meet each fate.
#[derive(Debug, Default)]
pub struct FaultRates {
    pub lost: u32,
    pub repeated: u32,
    pub late: u32,
}

pub struct Network {
    /// Milliseconds since the simulation began, on a clock that never jumps.
    pub now: Time,
    pub random: Rng,
    pub hosts: Vec<Host>,
    pub weather: FaultRates,
    pub last_late_arrival: Time,
    /// How many times each situation that was passed to [`Self::note`] has arisen.
    pub happened: BTreeMap<&'static str, u64>,
    traces: bool,
    in_flight: BTreeMap<(Time, u64), Box<Envelope>>,
    last_number: u64,
}

impl Network {
    pub fn new(seed: u64, traces: bool) -> Self {
        let host = |address| Host {
            address,
            due_at: 0,
            frozen_until: 0,
            cut_off_until: 0,
            buffers: false,
            clock_error: 0,
            clock_wrong_until: 0,
        };
        Self {
            now: 0,
            random: Rng::with_seed(seed),
            hosts: Address::all().map(host).collect(),
            weather: FaultRates::default(),
            last_late_arrival: 0,
            happened: BTreeMap::new(),
            traces,
            in_flight: BTreeMap::new(),
            last_number: 0,
        }
    }

    pub fn host(&mut self, address: Address) -> &mut Host {
        &mut self.hosts[address.place()]
    }

    pub fn wall_clock(&self, address: Address) -> Time {
        let host = &self.hosts[address.place()];
        FIRST_DATE + self.now + if self.now < host.clock_wrong_until { host.clock_error } else { 0 }
    }

    pub fn reaches_bus(&self, address: Address) -> bool {
        self.hosts[address.place()].cut_off_until <= self.now
            && self.hosts[Address::Stream.place()].cut_off_until <= self.now
    }

    pub fn chance(&mut self, percent: u32) -> bool {
        percent > 0 && self.random.u32(0..100) < percent
    }

    pub fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.random.u32(0..among.len() as u32) as usize]
    }

    pub fn number_below(&mut self, count: usize) -> usize {
        self.random.u32(0..count as u32) as usize
    }

    pub fn after(&mut self, wait: Range<Time>) -> Time {
        self.now + self.random.i64(wait)
    }

    pub fn new_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn trace(&self, line: impl FnOnce() -> String) {
        if self.traces {
            println!("{:>7} {:.700}", self.now, line());
        }
    }

    pub fn note(&mut self, what: &'static str) {
        self.trace(|| format!("* {what}"));
        *self.happened.entry(what).or_default() += 1;
    }

    /// Sends a request, and returns the inbox number that its answer will carry.
    pub fn request(
        &mut self,
        from: Address,
        to: impl IntoIterator<Item = Address>,
        message: &Message,
    ) -> u64 {
        let inbox = self.new_number();
        to.into_iter()
            .for_each(|to| self.send(Envelope { from, to, inbox, message: message.clone() }));
        inbox
    }

    pub fn answer(&mut self, request: &Envelope, message: Message) {
        self.send(Envelope { from: request.to, to: request.from, inbox: request.inbox, message });
    }

    pub fn send(&mut self, envelope: Envelope) {
        let mut leaves_at = self.now;
        for address in [envelope.from, Address::Stream, envelope.to] {
            let Host { cut_off_until, buffers, .. } = *self.host(address);
            if cut_off_until > self.now {
                if !buffers {
                    return;
                }
                // TCP tries again less and less often, so a new connection can overtake the old
                // one.
                leaves_at = leaves_at.max(cut_off_until + self.random.i64(0..3 * SECOND));
            }
        }
        if self.chance(self.weather.lost) {
            return self.note("a message was lost");
        }
        if self.chance(self.weather.repeated) {
            self.note("a message was repeated");
            self.dispatch(leaves_at, envelope.clone(), 50);
        }
        self.dispatch(leaves_at, envelope, self.weather.late);
    }

    fn dispatch(&mut self, mut leaves_at: Time, envelope: Envelope, percent_late: u32) {
        if self.chance(percent_late) {
            self.note("a message came late");
            let max_delay = self.pick(&[SECOND / 2, 3 * SECOND, 15 * SECOND]);
            leaves_at += self.random.i64(0..max_delay);
        }
        let arrives_at = leaves_at + self.random.i64(1..10);
        if leaves_at > self.now {
            self.last_late_arrival = self.last_late_arrival.max(arrives_at);
        }
        self.deliver_at(arrives_at, Box::new(envelope));
    }

    pub fn deliver_at(&mut self, time: Time, envelope: Box<Envelope>) {
        let number = self.new_number();
        self.in_flight.insert((time, number), envelope);
    }

    pub fn next_arrival(&self) -> Time {
        self.in_flight.first_key_value().map_or(NEVER, |((time, _), _)| *time)
    }

    pub fn take_arrival(&mut self) -> Box<Envelope> {
        self.in_flight.pop_first().unwrap().1
    }
}
