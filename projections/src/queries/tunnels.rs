//! Opens tunnels into pods, for `exec`, `attach`, `ssh` and `port-forward`.
//!
//! Once the caller is authorized, the tunnel gets a random id and is offered to the node's agent.
//! If the agent accepts, the access is recorded in the history, and only then does the caller learn
//! the id, without which it cannot use the tunnel. So the history has every access, and none that
//! an agent refused or never heard of. The caller and the agent then talk over the bus without this
//! service. While the tunnel is open the agent asks again whether it is still allowed, so that
//! revoking access closes it.

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{
    Answer, Connect, Passage, PodEntered, Purpose, Refusal, Tunnel, TunnelReply, Word,
    WorkloadName, change, question,
    subjects::{self, GATEWAY},
};
use allot_domain::{
    ClusterId, State, WorkloadId,
    access::{Grants, Sender, authenticate, authorize_question},
    nodes::Node,
    workloads::{Pod, Workload},
};

use super::{Caller, Sources, as_of};

const MAX_PROGRAM_BYTES: usize = 1_024;
const MAX_PORTS: usize = 64;

impl Sources {
    pub(super) async fn connect(
        &self,
        caller: &Caller,
        cluster: ClusterId,
        connect: &Connect,
    ) -> Result<Answer, Refusal> {
        let Caller { present: state, sender, .. } = caller;
        let passage = connect.passage.clone().unwrap_or_default();
        check_passage(&passage, connect).map_err(|refusal| refusal.within("passage"))?;
        if !connect.volume.is_empty() {
            return self.connect_to_volume(caller, cluster, connect).await;
        }
        if passage.purpose().is_copy() {
            return self.connect_to_files(caller, cluster, connect).await;
        }
        let name = WorkloadName { project: connect.project.clone(), name: connect.name.clone() };
        let named = state.find_workload(cluster, &name)?;
        let found = match connect.pod {
            Some(number) => state
                .part_with(&named, number)
                .and_then(|(part, index)| Some((part, part.pod(index)?))),
            None => state.first_running_pod(&named),
        };
        let running = found.filter(|(_, pod)| pod.is_live() && pod.started);
        let (workload, pod) = running.ok_or_else(|| not_running(&named, connect.pod))?;
        let entered =
            PodEntered { run: Some(workload.run_of(pod)), passage: Some(passage.clone()) };
        let answer = self.offer_to_pod(state, workload, pod, login_of(sender), passage).await?;
        self.record_access(sender, change::Kind::PodEntered(entered)).await?;
        Ok(answer)
    }

    /// Records the access in the history. If that fails, the caller must not get the tunnel.
    pub(super) async fn record_access(
        &self,
        sender: &Sender,
        event: change::Kind,
    ) -> Result<(), Refusal> {
        if self.record(sender, event).await {
            return Ok(());
        }
        Err(Refusal::unavailable(
            "it cannot be recorded in the history; check the control service, and try again",
        ))
    }

    /// Offers the pod's agent a tunnel between the pod and `login`, the bus identity of the other
    /// end.
    pub(super) async fn offer_to_pod(
        &self,
        state: &State,
        workload: &Workload,
        pod: &Pod,
        login: &str,
        passage: Passage,
    ) -> Result<Answer, Refusal> {
        let spec = workload.spec_of(pod.index).unwrap_or(workload.spec());
        let tunnel = Tunnel {
            login: login.to_owned(),
            run: Some(workload.run_of(pod)),
            placed_at: pod.placed_at,
            passage: Some(passage),
            stdin: spec.stdin(),
            tty: spec.tty(),
            ..Tunnel::default()
        };
        let node = state.nodes.get(&pod.node).ok_or_else(|| does_not_answer(&pod.node_name))?;
        self.offer_tunnel(state, node, tunnel).await
    }

    /// Gives the tunnel its id, and asks the node's agent to open its end.
    pub(super) async fn offer_tunnel(
        &self,
        state: &State,
        node: &Node,
        tunnel: Tunnel,
    ) -> Result<Answer, Refusal> {
        let mut id = [0; 16];
        getrandom::fill(&mut id)
            .map_err(|error| Refusal::unavailable(format!("there is no randomness ({error})")))?;
        let tunnel = Tunnel { id: hex::encode(id), node_login: node.login.to_string(), ..tunnel };
        let reply = self.ask_agent(&tunnel.node_login, subjects::tunnel_requests, &tunnel).await;
        let TunnelReply { refusal } = reply.ok_or_else(|| does_not_answer(&node.name))?;
        match refusal {
            Some(refusal) => Err(refusal),
            None => Ok(Answer { tunnel: Some(tunnel), ..as_of(&state.head) }),
        }
    }
}

pub(super) fn login_of(sender: &Sender) -> &str {
    sender.login.as_ref().map_or("", |login| &login.login)
}

fn not_running(workload: &Workload, pod: Option<u32>) -> Refusal {
    let name = workload.name();
    let phase = workload.phase().word();
    let cause = match pod {
        Some(number) => format!("its pod {number} is not running"),
        None => "no pod of it is running".to_owned(),
    };
    Refusal::conflict(format!(
        "workload {name} is {phase}, and {cause}; `allot workload describe {name}` says more"
    ))
}

fn does_not_answer(node: &str) -> Refusal {
    Refusal::unavailable(format!("the agent of {node} does not answer; try again when it does"))
}

fn check_passage(passage: &Passage, connect: &Connect) -> Result<(), Refusal> {
    let has_program = !passage.program.is_empty();
    let has_ports = !passage.ports.is_empty();
    let fits_purpose = match passage.purpose() {
        Purpose::Exec => has_program && !has_ports,
        Purpose::PortForward => has_ports && !has_program,
        Purpose::Attach | Purpose::Ssh | Purpose::CopyIn | Purpose::CopyOut => {
            !has_program && !has_ports
        }
        Purpose::Serve | Purpose::Move | Purpose::Unspecified => false,
    };
    if !fits_purpose || connect.run.is_some() {
        return Err(Refusal::invalid(
            "give exec with a program, port-forward with ports, attach, ssh, copy-in or copy-out",
        ));
    }
    let names_a_run = connect.workload_id != 0 || connect.attempt.is_some();
    let names_a_volume = !connect.volume.is_empty();
    if !passage.purpose().is_copy() && (names_a_run || names_a_volume) {
        return Err(Refusal::invalid(
            "a volume, a workload's id and an attempt are only for copying; leave them out",
        ));
    }
    if names_a_volume && (names_a_run || connect.pod.is_some() || !connect.name.is_empty()) {
        return Err(Refusal::invalid("give a volume or a workload, and not both"));
    }
    let are_ports_valid =
        passage.ports.iter().all(|port| u16::try_from(*port).is_ok_and(|port| port > 0));
    if passage.program.len() > MAX_PROGRAM_BYTES
        || passage.ports.len() > MAX_PORTS
        || !are_ports_valid
    {
        return Err(Refusal::invalid(
            "give a program's name of at most 1 KiB, or at most 64 ports from 1 to 65535",
        ));
    }
    Ok(())
}

/// Tells an agent whether the user of an open tunnel would still be granted that tunnel.
///
/// Only revoked access fails this check. A pod that goes away closes its tunnels by itself.
pub(super) fn check(state: &State, agent: &Sender, tunnel: &Tunnel) -> Result<(), Refusal> {
    let Some(node) = agent.node().and_then(|id| state.nodes.get(&id)) else { return Ok(()) };
    let run = tunnel.run.unwrap_or_default();
    let workload = state.workloads.get(&WorkloadId(run.workload_id));
    let is_on_node =
        |workload: &Workload| workload.pod(run.index).is_some_and(|pod| pod.node == node.id);
    let connect = match (&tunnel.granted_for, workload) {
        (Some(connect), _) => connect.clone(),
        (None, Some(workload)) if is_on_node(workload) && tunnel.login != GATEWAY => {
            let project = state.project_name(workload.project()).to_owned();
            Connect { project, name: workload.name().to_owned(), ..Connect::default() }
        }
        (None, _) => return Ok(()),
    };
    let connect = question::Kind::Connect(connect);
    let holder = authenticate(state, &tunnel.login, wall_clock());
    let allowed = holder.and_then(|holder| {
        authorize_question(state, &Grants::of(state, &holder), node.cluster, &connect)
    });
    // A `forbidden` refusal would be recorded in the history as an attempt by the node.
    allowed.map_err(|refusal| Refusal::unauthenticated(format!("your access has ended: {refusal}")))
}
