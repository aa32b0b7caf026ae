//! From a pod's spec, with its one container, to a workload's.

use allot_bus_schemas::Refusal;
use serde_json::{Value, json};

use super::{
    Reader,
    taking::{at, each, is_empty, list, refuse_if_stated, take, take_all, take_as, take_text},
    volumes,
};

const PROBE_TIMES: [&str; 5] = [
    "initialDelaySeconds",
    "periodSeconds",
    "timeoutSeconds",
    "successThreshold",
    "failureThreshold",
];

impl Reader {
    /// `fractions` are its template's annotations.
    pub(super) fn pod(&mut self, pod: &mut Value, fractions: &Value) -> Result<Value, Refusal> {
        refuse_if_stated(
            pod,
            "initContainers",
            "a pod has one container; put these steps in its command, or mount git",
        )?;
        let mut container = match at(pod, "containers").as_array_mut().map(Vec::as_mut_slice) {
            Some([only]) if only["image"].is_string() => only.take(),
            _ => {
                return Err(
                    Refusal::invalid("give one container, with an image").within("containers")
                );
            }
        };
        let fractions =
            if is_empty(fractions) { self.metadata.fractions.clone() } else { fractions.clone() };
        let mut spec = self
            .container(&mut container, &fractions)
            .map_err(|refusal| refusal.within("containers"))?;
        spec["storage"] = volumes::storage(pod, &mut container, &mut self.warnings)?;
        spec["security"] = security(pod, at(&mut container, "securityContext"));
        pod["containers"][0] = container;

        take(pod, "schedulerName");
        take_text(pod, "restartPolicy").iter().for_each(|policy| self.restart(policy));
        if let Some(name) = pod["priorityClassName"].as_str().map(str::to_owned)
            && *self.metadata.priority_class.get_or_insert_with(|| name.clone()) == name
        {
            take(pod, "priorityClassName");
        }
        spec["terminationGracePeriodSeconds"] = take(pod, "terminationGracePeriodSeconds");
        spec["imagePullSecrets"] =
            list(pod, "imagePullSecrets").map(|own| take_all(own, &["name"])).collect();
        spec["tolerations"] = list(pod, "tolerations")
            .map(|own| take_all(own, &["key", "operator", "value", "effect"]))
            .collect();
        spec["nodeAffinityRequired"] = affinity(pod)?;
        Ok(spec)
    }

    fn container(&mut self, container: &mut Value, fractions: &Value) -> Result<Value, Refusal> {
        refuse_if_stated(
            container,
            "envFrom",
            "name each variable under env, with a secretKeyRef or a configMapKeyRef",
        )?;
        take(container, "name");
        let mut spec =
            take_all(container, &["image", "imagePullPolicy", "command", "args", "workingDir"]);
        spec["compute"] = compute(at(container, "resources"), fractions)
            .map_err(|refusal| refusal.within("resources"))?;
        let mut variables = Vec::new();
        for stated in list(container, "env") {
            match variable(stated).map_err(|refusal| refusal.within("env"))? {
                own if own["name"] == "RUNAI_GPU_MEMORY_LIMIT" => {
                    let is_portion = own["value"]
                        .as_str()
                        .is_some_and(|text| text.parse().is_ok_and(|part: f64| part <= 1.0));
                    spec["compute"]
                        [if is_portion { "gpuPortionLimit" } else { "gpuMemoryLimit" }] =
                        own["value"].clone();
                }
                own => variables.push(own),
            }
        }
        let texts = format!("{} {} {}", spec["command"], spec["args"], json!(variables));
        let names = variables.iter().filter_map(|own| own["name"].as_str());
        for name in names.filter(|name| texts.contains(&format!("$({name})"))) {
            self.warnings.push(format!(
                "$({name}) is not expanded; have the program, or a shell, read the variable"
            ));
        }
        spec["environmentVariables"] = variables.into();
        spec["probes"] = probes(container);
        spec["ports"] = list(container, "ports")
            .filter(|port| !port["hostPort"].is_null())
            .map(port)
            .collect::<Result<_, _>>()?;
        Ok(spec)
    }
}

fn variable(stated: &mut Value) -> Result<Value, Refusal> {
    let (mut own, from) = (take_all(stated, &["name", "value"]), at(stated, "valueFrom"));
    if is_empty(from) {
        own["value"] =
            Some(own["value"].take()).filter(|value| !value.is_null()).unwrap_or_else(|| "".into());
    } else if !from["secretKeyRef"].is_null() {
        own["secret"] = take_all(at(from, "secretKeyRef"), &["name", "key"]);
    } else if !from["configMapKeyRef"].is_null() {
        own["configMap"] = take_all(at(from, "configMapKeyRef"), &["name", "key"]);
    } else if !from["fieldRef"].is_null() {
        take(at(from, "fieldRef"), "apiVersion");
        own["podFieldRef"] = take_as(at(from, "fieldRef"), &[("fieldPath", "path")]);
    } else {
        return Err(Refusal::invalid(
            "give a value, a secretKeyRef, a configMapKeyRef or a fieldRef",
        ));
    }
    Ok(own)
}

/// Kubernetes counts cores in thousandths with `m`.
fn cores(stated: Value) -> Value {
    let thousandths =
        stated.as_str().and_then(|text| text.trim().strip_suffix('m')?.parse::<u32>().ok());
    thousandths.map_or(stated, |count| format!("{}.{:03}", count / 1000, count % 1000).into())
}

/// A limit without a request is the request too.
fn compute(resources: &mut Value, fractions: &Value) -> Result<Value, Refusal> {
    let (mut compute, mut extended) = (json!({}), serde_json::Map::new());
    for (part, is_limit) in [("limits", true), ("requests", false)] {
        each(at(resources, part), |name, amount| {
            let (field, amount) = match name {
                "cpu" => ("cpuCore", cores(amount.take())),
                "memory" => ("cpuMemory", amount.take()),
                _ if !name.contains('/') => return Ok(()),
                _ => {
                    let amount = amount.take();
                    let other = extended
                        .insert(name.to_owned(), amount.clone())
                        .filter(|other| *other != amount);
                    return other.map_or(Ok(()), |_| {
                        Err(Refusal::invalid(
                            "its request and its limit differ; make them the same",
                        ))
                    });
                }
            };
            compute[format!("{field}Request")] = amount.clone();
            if is_limit {
                compute[format!("{field}Limit")] = amount;
            }
            Ok(())
        })
        .map_err(|refusal| refusal.within(part))?;
    }
    let whole = extended.shift_remove("nvidia.com/gpu");
    compute["gpuPortionRequest"] = fractions["gpu-fraction"].clone();
    compute["gpuMemoryRequest"] =
        fractions["gpu-memory"].as_str().map(|mebibytes| format!("{mebibytes}Mi")).into();
    if whole.is_some()
        && !(compute["gpuPortionRequest"].is_null() && compute["gpuMemoryRequest"].is_null())
    {
        return Err(Refusal::invalid(
            "it asks for whole GPUs, and by annotation for a fraction; keep one",
        ));
    }
    compute["gpuDevicesRequest"] =
        whole.unwrap_or_else(|| fractions["gpu-fraction-num-devices"].clone());
    compute["extendedResources"] = extended
        .into_iter()
        .map(|(name, amount)| json!({"resource": name, "quantity": amount}))
        .collect();
    Ok(compute)
}

fn port(stated: &mut Value) -> Result<Value, Refusal> {
    take(stated, "name");
    match take_text(stated, "protocol").as_deref() {
        None | Some("TCP") => {
            Ok(take_as(stated, &[("containerPort", "container"), ("hostPort", "external")]))
        }
        Some(_) => {
            Err(Refusal::invalid("only TCP is published; remove the others").within("ports"))
        }
    }
}

/// Of a container's TCP ports, the first that is named for a protocol, or else the first. The others are left.
pub(super) fn serving_port(pod: &mut Value) -> Value {
    let protocol = |port: &Value| match port["name"].as_str()?.split('-').next()? {
        "http" | "http1" => Some("http"),
        "grpc" | "h2c" => Some("grpc"),
        _ => None,
    };
    let ports = list(pod, "containers").flat_map(|container| list(container, "ports"));
    let usable = ports.filter(|own| {
        !own["containerPort"].is_null() && (own["protocol"].is_null() || own["protocol"] == "TCP")
    });
    let Some(port) = usable.min_by_key(|own| protocol(own).is_none()) else { return Value::Null };
    let served = json!({"protocol": protocol(port), "container": take(port, "containerPort")});
    take_all(port, &["name", "protocol"]);
    served
}

/// One that runs a command is left.
fn probes(container: &mut Value) -> Value {
    let ports = container["ports"].as_array().cloned().unwrap_or_default();
    let probe = at(container, "readinessProbe");
    let mut handlers =
        [("httpGet", &["path", "port", "scheme"][..]), ("tcpSocket", &["port"])].into_iter();
    let Some((kind, fields)) = handlers.find(|(kind, _)| probe[kind].is_object()) else {
        return Value::Null;
    };
    let mut handler = take_all(at(probe, kind), fields);
    if let Some(named) = ports.iter().find(|port| port["name"] == handler["port"]) {
        handler["port"] = named["containerPort"].clone();
    }
    let mut readiness = take_all(probe, &PROBE_TIMES);
    readiness["handler"] = json!({kind: handler});
    json!({"readiness": readiness})
}

/// The container's context wins over the pod's.
fn security(pod: &mut Value, context: &mut Value) -> Value {
    let shared = |context: &mut Value| {
        let mut own = take_as(
            context,
            &[
                ("runAsUser", "runAsUid"),
                ("runAsGroup", "runAsGid"),
                ("runAsNonRoot", "runAsNonRoot"),
            ],
        );
        own["seccompProfileType"] = take(at(context, "seccompProfile"), "type");
        own
    };
    let groups: Vec<_> = list(at(pod, "securityContext"), "supplementalGroups")
        .map(|group| group.take().to_string())
        .collect();
    let parts = [
        shared(at(pod, "securityContext")),
        shared(context),
        take_all(context, &["privileged", "allowPrivilegeEscalation", "readOnlyRootFilesystem"]),
        take_as(at(context, "capabilities"), &[("add", "capabilities")]),
        take_as(pod, &[("hostNetwork", "hostNetwork"), ("hostIPC", "hostIpc")]),
        json!({"supplementalGroups": groups.join(",").replace('"', "")}),
    ];
    let stated =
        parts.iter().filter_map(Value::as_object).flatten().filter(|(_, value)| !value.is_null());
    stated.map(|(name, value)| (name.clone(), value.clone())).collect()
}

fn affinity(pod: &mut Value) -> Result<Value, Refusal> {
    let equal = |key: &str, value: Value| json!({"key": key, "operator": "In", "values": [value]});
    let mut always: Vec<_> = take_text(pod, "nodeName")
        .map(|name| equal("kubernetes.io/hostname", name.into()))
        .into_iter()
        .collect();
    each(at(pod, "nodeSelector"), |key, value| {
        always.push(equal(key, value.take()));
        Ok(())
    })?;
    let required = at(
        at(at(pod, "affinity"), "nodeAffinity"),
        "requiredDuringSchedulingIgnoredDuringExecution",
    );
    let mut terms = Vec::new();
    for term in list(required, "nodeSelectorTerms") {
        refuse_if_stated(term, "matchFields", "match the label kubernetes.io/hostname instead")
            .map_err(|own| own.within("affinity"))?;
        let own =
            list(term, "matchExpressions").map(|own| take_all(own, &["key", "operator", "values"]));
        terms.push(json!({"matchExpressions": own.chain(always.clone()).collect::<Value>()}));
    }
    terms.extend(
        (terms.is_empty() && !always.is_empty()).then(|| json!({"matchExpressions": always})),
    );
    Ok(if terms.is_empty() { Value::Null } else { json!({"nodeSelectorTerms": terms}) })
}
