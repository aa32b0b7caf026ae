//! One simulation: whatever is due next happens, until the faults are over and the cluster has
//! converged.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use allot_domain::{State, Time};
use allot_event_log::append::StreamRequest;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    Layer,
    layer::{Context, SubscriberExt},
};

use super::{
    agent::Node,
    chaos::{Chaos, FAULTS_BEGIN, FAULTS_END},
    control::Control,
    network::{Address, CONTROLS, Envelope, Message, NEVER, NODES, Network, PROJECTIONS, SECOND},
    oracle::Oracle,
    projections::Projections,
    stream::{self, Stream},
    users::Users,
};

/// How long the cluster has to converge after the faults end. The most delayed messages take a
/// third of this time to arrive.
const TIME_TO_CONVERGE: Time = 60 * SECOND;

/// More steps than this mean that the cluster never rests. No simulation needs a tenth as many.
const MAX_STEPS: u32 = 200_000;

/// What the processes have in common.
pub struct World {
    pub network: Network,
    pub stream: Stream,
    /// The latest snapshot that a projections service has saved, from which every service starts.
    pub snapshot: State,
    pub oracle: Oracle,
}

pub trait Process {
    fn due_at(&self) -> Time;
    fn wake(&mut self, world: &mut World);
    fn receive(&mut self, envelope: Envelope, world: &mut World);
}

pub struct Simulation {
    pub world: World,
    pub chaos: Chaos,
    pub controls: Vec<Control>,
    pub projections: Vec<Projections>,
    pub nodes: Vec<Node>,
    pub users: Users,
    steps: u32,
    deliveries: DefaultHasher,
}

/// What happened in one simulation. The same seed always gives the same story.
#[derive(Debug, PartialEq)]
pub struct Story {
    pub happened: BTreeMap<&'static str, u64>,
    /// The hash of the last commit, which stands for the whole log.
    pub last_commit: [u8; 32],
    /// A hash of who got a message from whom, and when.
    deliveries: u64,
}

/// Fails the test when the product logs an error. The writer only logs a fault in the scheduler and
/// carries on, so the fault would otherwise go unnoticed.
struct FailOnError;

impl<S: Subscriber> Layer<S> for FailOnError {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        assert!(
            *event.metadata().level() != Level::ERROR,
            "the product logged an error: {event:?}"
        );
    }
}

impl Simulation {
    /// Runs the simulation for one seed. Panics as soon as an invariant is broken.
    pub fn play(seed: u64, traces: bool) -> Story {
        let _errors =
            tracing::subscriber::set_default(tracing_subscriber::registry().with(FailOnError));
        let mut simulation = Self::new(Network::new(seed, traces));
        let mut checked_at = FAULTS_END;
        simulation.run_until(checked_at);
        loop {
            checked_at = simulation.world.network.last_late_arrival.max(checked_at) + SECOND;
            simulation.run_until(checked_at);
            let Err(problem) = simulation.check_converged() else { break };
            simulation.world.network.trace(|| format!("not yet converged: {problem:#}"));
            assert!(
                checked_at < FAULTS_END + TIME_TO_CONVERGE,
                "the cluster does not converge: {problem:#}"
            );
        }
        let World { network, oracle, .. } = simulation.world;
        Story {
            happened: network.happened,
            last_commit: oracle.state.head.hash,
            deliveries: simulation.deliveries.finish(),
        }
    }

    fn new(mut network: Network) -> Self {
        let mut simulation = Self {
            chaos: Chaos::new(&mut network),
            controls: (0..CONTROLS).map(|number| Control::new(number, &mut network)).collect(),
            projections: (0..PROJECTIONS).map(Projections::new).collect(),
            nodes: (0..NODES)
                .map(|number| Node::new(number, FAULTS_BEGIN / 2, &mut network))
                .collect(),
            users: Users::new(),
            world: World {
                network,
                stream: Stream::default(),
                snapshot: State::default(),
                oracle: Oracle::default(),
            },
            steps: 0,
            deliveries: DefaultHasher::new(),
        };
        Address::all().for_each(|address| simulation.set_alarm(address));
        simulation
    }

    fn run_until(&mut self, end: Time) {
        loop {
            let network = &mut self.world.network;
            let (mut sleeper, mut wakes_at) = (Address::Stream, NEVER);
            for host in &network.hosts {
                if host.due_at < wakes_at {
                    (sleeper, wakes_at) = (host.address, host.due_at);
                }
            }
            let arrives_at = network.next_arrival();
            let next = arrives_at.min(wakes_at).min(self.chaos.due_at);
            network.now = next.min(end);
            if next > end {
                return;
            }
            self.steps += 1;
            assert!(self.steps < MAX_STEPS, "the cluster never rests");
            if next == self.chaos.due_at {
                self.inject_next_fault();
            } else if next == arrives_at {
                self.deliver();
            } else {
                self.wake(sleeper);
            }
        }
    }

    fn wake(&mut self, address: Address) {
        let leaders = |this: &Self| this.controls.iter().filter_map(Control::writer).count();
        let led_before = leaders(self);
        let (process, world) = self.process(address);
        process.wake(world);
        self.set_alarm(address);
        if leaders(self) > led_before.max(1) {
            self.world.network.note("two writers led at once");
        }
    }

    fn deliver(&mut self) {
        let network = &mut self.world.network;
        let envelope = network.take_arrival();
        let (from, to) = (envelope.from, envelope.to);
        let thaws_at = network.host(to).frozen_until;
        if thaws_at > network.now {
            return network.deliver_at(thaws_at, envelope);
        }
        (network.now, from, to, envelope.inbox).hash(&mut self.deliveries);
        network.trace(|| {
            format!("{from:?} to {to:?}, inbox {}: {}", envelope.inbox, envelope.message)
        });
        if to == Address::Stream {
            if matches!(envelope.message, Message::ToStream(StreamRequest::Publish { .. })) {
                self.spring_ambush(from);
            }
            return stream::serve(&envelope, &mut self.world);
        }
        let (process, world) = self.process(to);
        process.receive(*envelope, world);
        self.set_alarm(to);
    }

    pub fn set_alarm(&mut self, address: Address) {
        let due_at =
            if address == Address::Stream { NEVER } else { self.process(address).0.due_at() };
        let now = self.world.network.now;
        let host = self.world.network.host(address);
        host.due_at = due_at.max(host.frozen_until).max(now);
    }

    fn process(&mut self, address: Address) -> (&mut dyn Process, &mut World) {
        let process: &mut dyn Process = match address {
            Address::Stream => unreachable!("the stream only answers"),
            Address::Users => &mut self.users,
            Address::Control(number) => &mut self.controls[number],
            Address::Projections(number) => &mut self.projections[number],
            Address::Node(number) => &mut self.nodes[number],
        };
        (process, &mut self.world)
    }
}
