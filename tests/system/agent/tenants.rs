//! Three users on a real agent: `ann` and `amy` in the project `default`, and `bo` in the project `other`.

use serde_json::Value;

use super::machine::Machine;
use crate::system::people::Person;

pub struct Tenant<'a> {
    machine: &'a Machine,
    pub person: Person<'a>,
    project: &'static str,
}

pub fn tenants(machine: &Machine) -> [Tenant<'_>; 3] {
    machine.cluster.ask("project create other");
    [("ann", "default"), ("amy", "default"), ("bo", "other")].map(|(name, project)| {
        let person = machine.cluster.robot(name, "ai-practitioner", &format!("project/{project}"));
        Tenant { machine, person, project }
    })
}

impl Tenant<'_> {
    /// Submits a script that runs in the pod's default working directory. Returns the workload's name with its project.
    #[track_caller]
    pub fn submit(&self, workload: &str, script: &str) -> String {
        let command = if workload.contains("-i ") { "--command" } else { "" };
        let flags = format!(
            "-p {} --cpu-core-request 0.01 --termination-grace-period 0s {command}",
            self.project
        );
        let script = shlex::try_quote(script).unwrap();
        let submitted =
            self.person.ask(&format!("training submit {workload} {flags} -- sh -c {script}"));
        format!("{} -p {}", submitted["name"].as_str().unwrap(), self.project)
    }

    /// Returns the workload, and the first line of its output.
    #[track_caller]
    pub fn start(&self, workload: &str, script: &str) -> (Value, String) {
        let name = self.submit(workload, script);
        let line = self.machine.output(&name, 1).remove(0);
        (self.machine.cluster.reach("Running", &name), line)
    }

    /// Returns its output.
    #[track_caller]
    pub fn complete(&self, workload: &str, script: &str) -> String {
        let name = self.submit(workload, script);
        self.machine.finish(&name, "Completed");
        self.machine.cluster.print(&format!("workload logs {name}")).trim().to_owned()
    }
}
