//! Giving someone a tunnel into a pod: authorize, record, and then introduce them to the node's agent.

use allot_bus_schemas::{
    Answer, Connect, Passage, PodEntered, Purpose, Refusal, Tunnel, TunnelReply, Word, WorkloadName, change, question,
    subjects::{self, GATEWAY},
};
use allot_domain::{
    ClusterId, State, WorkloadId,
    access::{Grants, Sender, authenticate, authorize_question},
    workloads::{Pod, Workload},
};

use super::{Caller, Sources, as_of};
use crate::wall_clock;

const PROGRAM_BYTES: usize = 1_024;
const MOST_PORTS: usize = 64;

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
        let named = state
            .find_workload(cluster, &WorkloadName { project: connect.project.clone(), name: connect.name.clone() })?;
        let found = match connect.pod {
            Some(number) => state.part_with(&named, number).and_then(|(part, index)| Some((part, part.pod(index)?))),
            None => state.first_running_pod(&named),
        };
        let (workload, pod) = found.filter(|(_, pod)| pod.is_live() && pod.started).ok_or_else(|| {
            let (name, phase) = (named.name(), named.phase().word());
            let which = connect.pod.map_or("no pod of it is".to_owned(), |number| format!("its pod {number} is not"));
            Refusal::conflict(format!(
                "workload {name} is {phase}, and {which} running; `allot workload describe {name}` says more"
            ))
        })?;
        let entered = PodEntered { run: Some(workload.run_of(pod)), passage: Some(passage.clone()) };
        if !self.record(sender, change::Kind::PodEntered(entered)).await {
            return Err(Refusal::unavailable(
                "it cannot be recorded in the history; check the control service, and try again",
            ));
        }
        let login = sender.login.as_ref().map_or("", |login| &login.login);
        self.introduce(state, workload, pod, login, passage).await
    }

    pub(super) async fn introduce(
        &self,
        state: &State,
        workload: &Workload,
        pod: &Pod,
        login: &str,
        passage: Passage,
    ) -> Result<Answer, Refusal> {
        let silent =
            || Refusal::unavailable(format!("the agent of {} does not answer; try again when it does", pod.node_name));
        let mut id = [0; 16];
        getrandom::fill(&mut id).map_err(|error| Refusal::unavailable(format!("there is no randomness ({error})")))?;
        let spec = workload.spec_of(pod.index).unwrap_or(workload.spec());
        let tunnel = Tunnel {
            id: hex::encode(id),
            login: login.to_owned(),
            node_login: state.nodes.get(&pod.node).ok_or_else(silent)?.login.to_string(),
            run: Some(workload.run_of(pod)),
            placed_at: pod.placed_at,
            passage: Some(passage),
            stdin: spec.stdin(),
            tty: spec.tty(),
        };
        let reply = self.ask_agent(&tunnel.node_login, subjects::tunnel_requests, &tunnel).await;
        let TunnelReply { refusal } = reply.ok_or_else(silent)?;
        refusal.map_or(Ok(Answer { tunnel: Some(tunnel), ..as_of(&state.head) }), Err)
    }
}

fn check_passage(passage: &Passage, connect: &Connect) -> Result<(), Refusal> {
    let (has_program, has_ports) = (!passage.program.is_empty(), !passage.ports.is_empty());
    let is_whole = match passage.purpose() {
        Purpose::Exec => has_program && !has_ports,
        Purpose::PortForward => has_ports && !has_program,
        Purpose::Attach | Purpose::Ssh => !has_program && !has_ports,
        Purpose::Serve | Purpose::Unspecified => false,
    };
    if !is_whole || connect.run.is_some() {
        return Err(Refusal::invalid("give exec with a program, port-forward with ports, attach, or ssh"));
    }
    let are_ports = passage.ports.iter().all(|port| u16::try_from(*port).is_ok_and(|port| port > 0));
    if passage.program.len() > PROGRAM_BYTES || passage.ports.len() > MOST_PORTS || !are_ports {
        return Err(Refusal::invalid("give a program's name of at most 1 KiB, or at most 64 ports from 1 to 65535"));
    }
    Ok(())
}

/// Whether its holder would be given it now. Only a revocation ends it: a pod that is going ends it by itself.
pub(super) fn check(state: &State, node: &Sender, tunnel: &Tunnel) -> Result<(), Refusal> {
    let run = tunnel.run.unwrap_or_default();
    let is_there =
        |own: &&std::sync::Arc<Workload>| own.pod(run.index).is_some_and(|pod| Some(pod.node) == node.node());
    let Some(workload) = state.workloads.get(&WorkloadId(run.workload_id)).filter(is_there) else { return Ok(()) };
    if tunnel.login == GATEWAY {
        return Ok(());
    }
    let (project, name) = (state.project_name(workload.project()).to_owned(), workload.name().to_owned());
    let connect = question::Kind::Connect(Connect { project, name, ..Connect::default() });
    let holder = authenticate(state, &tunnel.login, wall_clock());
    let allowed =
        holder.and_then(|holder| authorize_question(state, &Grants::of(state, &holder), workload.cluster, &connect));
    // Not as `forbidden`, which would be held against the node.
    allowed.map_err(|refusal| Refusal::unauthenticated(format!("your access has ended: {refusal}")))
}
