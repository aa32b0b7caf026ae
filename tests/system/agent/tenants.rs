//! Three ordinary users, for tests of what one user's pods can do to another's.

use serde_json::Value;

use super::machine::Machine;
use crate::system::people::Person;

/// A signed-in service account with the role `ai-practitioner` in one project.
pub struct Tenant<'a> {
    machine: &'a Machine,
    pub person: Person<'a>,
    project: &'static str,
}

/// Creates `ann` and `amy` in the project `default`, and `bo` in the new project `other`.
pub fn tenants(machine: &Machine) -> [Tenant<'_>; 3] {
    machine.cluster.ask("project create other");
    [("ann", "default"), ("amy", "default"), ("bo", "other")].map(|(name, project)| {
        let person =
            machine.cluster.service_account(name, "ai-practitioner", &format!("project/{project}"));
        Tenant { machine, person, project }
    })
}

impl Tenant<'_> {
    /// Submits a script that runs in the pod's default working directory. `workload` is a name
    /// followed by any flags. Returns `NAME -p PROJECT`, which selects the workload in a command.
    #[track_caller]
    pub fn submit(&self, workload: &str, script: &str) -> String {
        let project = self.project;
        let command_flag = if workload.contains("-i ") { "--command" } else { "" };
        let flags = format!(
            "-p {project} --cpu-core-request 0.01 --termination-grace-period 0s {command_flag}"
        );
        let script = shlex::try_quote(script).unwrap();
        let submitted =
            self.person.ask(&format!("training submit {workload} {flags} -- sh -c {script}"));
        format!("{} -p {project}", submitted["name"].as_str().unwrap())
    }

    /// Submits a script, and waits until it is running and has printed a line. Returns the
    /// workload and that line.
    #[track_caller]
    pub fn start(&self, workload: &str, script: &str) -> (Value, String) {
        let name = self.submit(workload, script);
        let first_line = self.machine.output(&name, 1).remove(0);
        (self.machine.cluster.wait_for_phase("Running", &name), first_line)
    }

    /// Runs a script that must succeed, and returns its trimmed output.
    #[track_caller]
    pub fn complete(&self, workload: &str, script: &str) -> String {
        let name = self.submit(workload, script);
        self.machine.finish(&name, "Completed");
        self.machine.cluster.print(&format!("workload logs {name}")).trim().to_owned()
    }
}
