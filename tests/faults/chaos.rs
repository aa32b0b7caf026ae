//! Which faults a seed has, and when and whom they strike.

use allot_bus::full_disk::Sign;
use allot_domain::Time;

use super::{
    network::{Address, CONTROLS, FaultRates, NEVER, NODES, Network, PROJECTIONS, SECOND},
    simulation::Simulation,
};

/// When the first fault may strike. The cluster is set up by then.
pub const FAULTS_BEGIN: Time = SECOND;

/// When the last fault is over, though messages may still be on their way.
pub const FAULTS_END: Time = 28 * SECOND;

const HOUR: Time = 3_600 * SECOND;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Crash,
    Freeze,
    CutOff,
    ClockJump,
    MachineRestart,
    GpuFailure,
    BusOutage,
    BusFull,
    LeaseVanishes,
    /// The next leader that publishes a commit crashes, freezes or is cut off before the stream's
    /// answer reaches it.
    Ambush,
}

pub struct Chaos {
    faults: Vec<Fault>,
    /// Whether a [`Fault::Ambush`] is waiting for the next publish.
    lies_in_ambush: bool,
    pub due_at: Time,
}

impl Chaos {
    /// Chooses the kinds of fault for a seed. Each seed leaves some kinds out, since one kind can
    /// keep another from having any effect.
    pub fn new(network: &mut Network) -> Self {
        use Fault::*;
        let all = [
            Crash,
            Crash,
            Freeze,
            Freeze,
            CutOff,
            CutOff,
            ClockJump,
            MachineRestart,
            GpuFailure,
            GpuFailure,
        ];
        let all = all.into_iter().chain([BusOutage, BusFull, LeaseVanishes, Ambush]);
        Self {
            faults: all.filter(|_| network.chance(60)).collect(),
            lies_in_ambush: false,
            due_at: FAULTS_BEGIN,
        }
    }
}

impl Simulation {
    /// Injects the next random fault, or ends the faults once [`FAULTS_END`] is reached.
    pub fn inject_next_fault(&mut self) {
        let network = &mut self.world.network;
        if network.now >= FAULTS_END {
            (network.weather, self.chaos.lies_in_ambush, self.chaos.due_at) =
                (FaultRates::default(), false, NEVER);
            return network.trace(|| "the faults are over".into());
        }
        self.chaos.due_at = network.after(0..4 * SECOND).min(FAULTS_END);
        if network.chance(30) {
            let [lost, repeated, late] = [(); 3].map(|()| network.pick(&[0, 0, 2, 5, 15]));
            network.weather = FaultRates { lost, repeated, late };
            network.trace(|| format!("{:?}", network.weather));
        }
        if !self.chaos.faults.is_empty() {
            let fault = network.pick(&self.chaos.faults);
            let victim = self.victim_of(fault);
            self.strike(fault, victim);
        }
    }

    /// Strikes the writer that has just published, if a [`Fault::Ambush`] is waiting.
    pub fn spring_ambush(&mut self, publisher: Address) {
        if std::mem::take(&mut self.chaos.lies_in_ambush) {
            self.world.network.note("a writer was struck with a publish in flight");
            let fault = self.world.network.pick(&[Fault::Crash, Fault::Freeze, Fault::CutOff]);
            self.strike(fault, publisher);
        }
    }

    fn victim_of(&mut self, fault: Fault) -> Address {
        let network = &mut self.world.network;
        let node = Address::Node(network.number_below(NODES));
        let control = Address::Control(network.number_below(CONTROLS));
        let projections = Address::Projections(network.number_below(PROJECTIONS));
        let leader = self.world.stream.lease.map_or(control, |(holder, _)| holder);
        match fault {
            Fault::Crash | Fault::Freeze | Fault::CutOff => {
                network.pick(&[leader, control, projections, node, node])
            }
            Fault::ClockJump => network.pick(&[leader, leader, control, node, Address::Users]),
            Fault::MachineRestart | Fault::GpuFailure => node,
            Fault::BusOutage | Fault::BusFull | Fault::LeaseVanishes | Fault::Ambush => {
                Address::Stream
            }
        }
    }

    fn strike(&mut self, fault: Fault, victim: Address) {
        let network = &mut self.world.network;
        // A fault may be shorter than the writer's lease, longer than the lease, or longer than the
        // silence after which a node counts as lost.
        let longest = network.pick(&[
            SECOND,
            5 * SECOND,
            if victim == Address::Stream { 12 * SECOND } else { 20 * SECOND },
        ]);
        let until = network.after(longest / 4..longest).min(FAULTS_END);
        network.trace(|| format!("{fault:?} of {victim:?}, until {until}"));
        match (fault, victim) {
            (Fault::Crash, Address::Control(number)) => {
                network.note("a control service crashed");
                self.controls[number].crash(until);
            }
            (Fault::Crash, Address::Projections(number)) => {
                network.note("a projections service crashed");
                self.projections[number].crash(until);
            }
            (Fault::Crash, Address::Node(number)) => {
                network.note("an agent crashed");
                self.nodes[number].crash_agent(until);
            }
            (Fault::MachineRestart, Address::Node(number)) => {
                network.note("a machine restarted");
                self.nodes[number].crash_agent(until);
                self.nodes[number].machine.restart();
            }
            (Fault::GpuFailure, Address::Node(number)) => {
                self.nodes[number].fail_or_mend_a_gpu(&mut self.world)
            }
            (Fault::Freeze, _) => {
                network.note("a process froze");
                network.host(victim).frozen_until = until;
            }
            (Fault::CutOff | Fault::BusOutage, _) => {
                network.note(if victim == Address::Stream {
                    "the bus was out"
                } else {
                    "a host was cut off"
                });
                let buffers = network.chance(40);
                let host = network.host(victim);
                (host.cut_off_until, host.buffers) = (until, buffers);
            }
            (Fault::ClockJump, _) => {
                let size =
                    if network.chance(25) { HOUR } else { network.random.i64(SECOND..20 * SECOND) };
                let error = network.pick(&[size, -size]);
                network.note(if error > 0 {
                    "a clock jumped ahead"
                } else {
                    "a clock jumped back"
                });
                let host = network.host(victim);
                (host.clock_error, host.clock_wrong_until) = (error, until);
            }
            (Fault::BusFull, _) => {
                let sign = network.pick(&[Sign::WriteFailed, Sign::AtLimit, Sign::Silence]);
                self.world.stream.full = Some((sign, until));
            }
            (Fault::LeaseVanishes, _) => {
                network.note("the lease vanished");
                self.world.stream.lease = None;
            }
            (Fault::Ambush, _) => self.chaos.lies_in_ambush = true,
            _ => unreachable!("{fault:?} cannot strike {victim:?}"),
        }
        self.set_alarm(victim);
    }
}
