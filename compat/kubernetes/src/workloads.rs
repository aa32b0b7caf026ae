//! Converts the spec of each kind of Kubernetes object. Each value that is used is taken out of the
//! object, so that whatever remains can be reported as left out.

use allot_bus_schemas::{
    Autoscaling, CleanPodPolicy, Framework, Refusal, RestartPolicy, SubmitWorkload, WorkloadKind,
    WorkloadSpec,
};

use crate::{
    Converter, container,
    ignored::{self, Part},
    objects::{
        DeploymentSpec, JobSpec, KubeflowJobSpec, LeaderWorkerSetSpec, LeaderWorkerTemplate,
        PodSpec, PodTemplate, ReplicaSpec,
    },
    values::{read_number, take_count, take_word},
};

#[derive(Clone, Copy, PartialEq)]
pub enum KubeflowJob {
    PyTorch,
    TensorFlow,
    Mpi,
    XgBoost,
    Jax,
}

/// The pods of a Kubeflow job.
#[derive(Default)]
struct Roles {
    master: Option<WorkloadSpec>,
    /// The spec of one worker, with the number of workers in `num_workers`.
    workers: Option<WorkloadSpec>,
}

/// The pods of one replica of a `LeaderWorkerSet`.
struct Group {
    /// How many pods it has, the leader included.
    size: u32,
    leader: WorkloadSpec,
    worker: WorkloadSpec,
}

impl Converter {
    pub(crate) fn bare_pod(&mut self, pod: &mut PodSpec) -> Result<SubmitWorkload, Refusal> {
        let gpu_fraction = self.metadata.default_gpu_fraction.clone();
        Ok(submission(WorkloadKind::Training, self.pod(pod, &gpu_fraction)?))
    }

    pub(crate) fn job(&mut self, job: &mut JobSpec) -> Result<SubmitWorkload, Refusal> {
        ignored::discard(Part::JobSpec, &mut job.other);
        let parallelism = take_count(&mut job.parallelism, "parallelism")?.unwrap_or(1);
        let completions = take_count(&mut job.completions, "completions")?.unwrap_or(parallelism);

        let mut spec = self.template(&mut job.template, "template")?;
        if parallelism > 1 || completions > 1 {
            spec.parallelism = Some(parallelism);
            spec.completions = Some(completions);
        }
        // A Job is retried up to its `backoffLimit`, whatever its pod's restart policy.
        self.restart_policy = RestartPolicy::OnFailure;
        spec.backoff_limit = job.backoff_limit.take();

        refuse_if_suspended(job.suspend.take(), "suspend")?;
        spec.time_limit_seconds = job.active_deadline_seconds.take();
        spec.auto_deletion_time_after_completion_seconds = job.ttl_seconds_after_finished.take();
        Ok(submission(WorkloadKind::Training, spec))
    }

    pub(crate) fn deployment(
        &mut self,
        deployment: &mut DeploymentSpec,
    ) -> Result<SubmitWorkload, Refusal> {
        ignored::discard(Part::DeploymentSpec, &mut deployment.other);
        let replicas = take_count(&mut deployment.replicas, "replicas")?.unwrap_or(1);

        let mut spec = self.template(&mut deployment.template, "template")?;
        spec.autoscaling = Some(Autoscaling {
            min_replicas: Some(replicas),
            max_replicas: Some(replicas),
            ..Autoscaling::default()
        });
        if let Some(only) = deployment.template.spec.containers.first_mut() {
            spec.serving_port = container::take_serving_port(only);
        }
        self.restart_policy = RestartPolicy::Always;
        Ok(submission(WorkloadKind::Inference, spec))
    }

    pub(crate) fn leader_worker_set(
        &mut self,
        set: &mut LeaderWorkerSetSpec,
    ) -> Result<SubmitWorkload, Refusal> {
        let replicas = take_count(&mut set.replicas, "replicas")?.unwrap_or(1);
        let Group { size, leader, worker } = self
            .group(&mut set.leader_worker_template)
            .map_err(|refusal| refusal.within("leaderWorkerTemplate"))?;
        self.restart_policy = RestartPolicy::Always;

        // A leader without workers is an ordinary pod, so each replica becomes one worker.
        let (mut spec, mut leader) = if size == 1 {
            (WorkloadSpec { num_workers: Some(replicas), ..leader }, None)
        } else {
            (WorkloadSpec { num_workers: Some(size - 1), ..worker }, Some(Box::new(leader)))
        };
        spec.min_replicas = Some(replicas);
        spec.max_replicas = Some(replicas);
        if let Some(leader) = &mut leader {
            self.remove_grace_period(leader, &spec);
        }
        Ok(SubmitWorkload { leader_spec: leader, ..submission(WorkloadKind::Distributed, spec) })
    }

    fn group(&mut self, templates: &mut LeaderWorkerTemplate) -> Result<Group, Refusal> {
        ignored::discard(Part::LeaderWorkerTemplate, &mut templates.other);
        let size = take_count(&mut templates.size, "size")?.unwrap_or(1);
        let worker = self.template(&mut templates.worker_template, "workerTemplate")?;
        let leader = match &mut templates.leader_template {
            Some(template) => self.template(template, "leaderTemplate")?,
            None => worker.clone(),
        };
        Ok(Group { size, leader, worker })
    }

    pub(crate) fn kubeflow_job(
        &mut self,
        job: &mut KubeflowJobSpec,
        kind: KubeflowJob,
    ) -> Result<SubmitWorkload, Refusal> {
        let (framework, field, replicas_by_role) = match kind {
            KubeflowJob::PyTorch => {
                (Framework::Pytorch, "pytorchReplicaSpecs", &mut job.pytorch_replica_specs)
            }
            KubeflowJob::TensorFlow => (Framework::Tf, "tfReplicaSpecs", &mut job.tf_replica_specs),
            KubeflowJob::Mpi => (Framework::Mpi, "mpiReplicaSpecs", &mut job.mpi_replica_specs),
            KubeflowJob::XgBoost => {
                (Framework::Xgboost, "xgbReplicaSpecs", &mut job.xgb_replica_specs)
            }
            KubeflowJob::Jax => (Framework::Jax, "jaxReplicaSpecs", &mut job.jax_replica_specs),
        };
        let mut roles = Roles::default();
        for (role, replicas) in replicas_by_role {
            if let Some(replicas) = replicas {
                self.add_role(&mut roles, role, replicas)
                    .map_err(|refusal| refusal.within(role).within(field))?;
            }
        }
        let (mut spec, mut master) = match roles {
            Roles { workers: Some(workers), master } => (workers, master.map(Box::new)),
            // A distributed workload must have a worker, so a lone master becomes one.
            Roles { workers: None, master: Some(master) } => {
                (WorkloadSpec { num_workers: Some(1), ..master }, None)
            }
            Roles { workers: None, master: None } => {
                return Err(Refusal::invalid("it has no pods; give it a Worker").within(field));
            }
        };
        spec.set_distributed_framework(framework);
        spec.min_replicas = job.elastic_policy.min_replicas.take();
        spec.max_replicas = job.elastic_policy.max_replicas.take();
        spec.slots_per_worker = take_slots_per_worker(job, kind)?;

        let policy = &mut job.run_policy;
        refuse_if_suspended(policy.suspend.take(), "runPolicy.suspend")?;
        spec.backoff_limit = policy.backoff_limit.take();
        spec.time_limit_seconds = policy.active_deadline_seconds.take();
        spec.auto_deletion_time_after_completion_seconds = policy.ttl_seconds_after_finished.take();
        spec.clean_pod_policy =
            take_word::<CleanPodPolicy>(&mut policy.clean_pod_policy, "runPolicy.cleanPodPolicy")?;

        // The job must be able to complete, even if its workers' policy is `Always`.
        if self.restart_policy == RestartPolicy::Always {
            self.restart_policy = RestartPolicy::OnFailure;
        }
        if let Some(master) = &mut master {
            self.remove_grace_period(master, &spec);
        }
        Ok(SubmitWorkload { master_spec: master, ..submission(WorkloadKind::Distributed, spec) })
    }

    fn add_role(
        &mut self,
        roles: &mut Roles,
        role: &str,
        replicas: &mut ReplicaSpec,
    ) -> Result<(), Refusal> {
        let count = take_count(&mut replicas.replicas, "replicas")?.unwrap_or(1);
        let spec = self.template(&mut replicas.template, "template")?;
        self.take_restart_policy(&mut replicas.restart_policy);
        match role.to_ascii_lowercase().as_str() {
            "worker" => roles.workers = Some(WorkloadSpec { num_workers: Some(count), ..spec }),
            "master" | "chief" | "launcher" if count == 1 && roles.master.is_none() => {
                roles.master = Some(spec);
            }
            _ => {
                return Err(Refusal::invalid(
                    "there can be workers, and one master, chief or launcher; remove any others",
                ));
            }
        }
        Ok(())
    }

    /// Converts the pod template. `field` is its name in the object, for error messages.
    fn template(
        &mut self,
        template: &mut PodTemplate,
        field: &str,
    ) -> Result<WorkloadSpec, Refusal> {
        let gpu_fraction = self.metadata.take_from_template(&mut template.metadata);
        self.pod(&mut template.spec, &gpu_fraction)
            .map_err(|refusal| refusal.within("spec").within(field))
    }

    /// Takes a pod's restart policy. A workload has only one, so the policy that restarts in the
    /// most cases wins.
    pub(crate) fn take_restart_policy(&mut self, policy: &mut Option<String>) {
        match policy.take().as_deref() {
            None | Some("Never") => {}
            Some("Always") => self.restart_policy = RestartPolicy::Always,
            Some(_) if self.restart_policy == RestartPolicy::Always => {}
            Some(_) => self.restart_policy = RestartPolicy::OnFailure,
        }
    }

    /// Removes the grace period of a master or a leader, since all of a workload's pods use the
    /// workers' grace period.
    fn remove_grace_period(&mut self, master: &mut WorkloadSpec, workers: &WorkloadSpec) {
        let seconds = master.termination_grace_period_seconds.take();
        if seconds.is_some() && seconds != workers.termination_grace_period_seconds {
            self.warnings
                .push("all its pods have the workers' terminationGracePeriodSeconds".into());
        }
    }
}

fn submission(kind: WorkloadKind, spec: WorkloadSpec) -> SubmitWorkload {
    SubmitWorkload { kind: kind.into(), spec: Some(Box::new(spec)), ..SubmitWorkload::default() }
}

fn take_slots_per_worker(
    job: &mut KubeflowJobSpec,
    kind: KubeflowJob,
) -> Result<Option<u32>, Refusal> {
    let (field, slots) = match kind {
        KubeflowJob::Mpi => ("slotsPerWorker", job.slots_per_worker.take()),
        _ => ("nprocPerNode", job.nproc_per_node.take()),
    };
    match slots.as_deref() {
        // These two words ask for a process on each GPU, which is Allot's default.
        None | Some("auto" | "gpu") => Ok(None),
        Some(number) => read_number(number, field).map(Some),
    }
}

fn refuse_if_suspended(suspend: Option<bool>, field: &str) -> Result<(), Refusal> {
    if suspend == Some(true) {
        let message =
            "it would start at once; remove `suspend`, and use --after or `allot workload suspend`";
        return Err(Refusal::invalid(message).within(field));
    }
    Ok(())
}
