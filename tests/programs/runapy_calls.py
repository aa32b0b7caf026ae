"""Creates, reads, changes and deletes each kind of object with Run:ai's own Python client.

It fails at the first request that is refused.
"""

import sys

from runai import api, models
from runai.api_client import ApiClient
from runai.configuration import Configuration

url, client_id, client_secret = sys.argv[1:]
client = ApiClient(Configuration(client_id=client_id, client_secret=client_secret, runai_base_url=url))


def call(method, *arguments, **named):
    print(f"{type(method.__self__).__name__}.{method.__name__}", flush=True)
    return method(*arguments, **named).data


def new(model, **fields):
    return getattr(models, model).from_dict(fields)


clusters, pools, nodes = api.ClustersApi(client), api.NodePoolsApi(client), api.NodesApi(client)
cluster = call(clusters.get_clusters)[0]["uuid"]
call(clusters.get_cluster_by_uuid, cluster)
call(clusters.delete_cluster, call(clusters.create_cluster, new("ClusterCreationRequest", name="west"))["uuid"])
call(nodes.get_nodes, cluster)
call(nodes.get_tenant_nodes)
default_pool = call(pools.get_nodepools)["nodepools"][0]["id"]
pool = call(
    pools.create_nodepool, new("NodepoolCreateFields", name="p", labelKey="k", labelValue="v", clusterId=cluster)
)
call(
    pools.patch_nodepool, pool["id"], new("NodepoolUpdateFields", placementStrategy={"cpu": "spread", "gpu": "spread"})
)
call(pools.get_nodepool, pool["id"])
call(pools.delete_nodepool, pool["id"])
topologies = api.NetworkTopologiesApi(client)
topology = new("NetworkTopologyCreateRequest", name="t", levels=["rack"], clusterId=cluster)
topology = call(topologies.create_network_topology, topology)["id"]
call(topologies.get_network_topologies)
call(topologies.delete_network_topology, topology)

departments, projects = api.DepartmentsApi(client), api.ProjectsApi(client)
resources = [{"nodePool": {"id": default_pool, "name": "default"}, "gpu": {"deserved": 4, "limit": -1}}]
department = new("DepartmentCreationRequest", name="research", clusterId=cluster, resources=resources)
department = call(departments.create_department, department)["id"]
call(departments.update_department, department, new("DepartmentUpdateRequest", resources=resources))
call(departments.get_departments)
project = new("ProjectCreationRequest", name="vision", clusterId=cluster, parentId=department, resources=resources)
project = call(projects.create_project, project)["id"]
call(projects.update_project, project, new("ProjectUpdateRequest", resources=resources))
call(projects.patch_project_resources, project, [models.ResourcesNullable.from_dict(resources[0])])
assert call(projects.get_project, project)["resources"][0]["gpu"]["deserved"] == 4
assert len(call(projects.get_projects, filter_by=["name==vision"])["projects"]) == 1

users, accounts, rules = api.UsersApi(client), api.ServiceAccountsApi(client), api.AccessRulesApi(client)
user = call(users.create_user, new("UserCreationRequest1", email="kim@example.com"))["id"]
call(users.reset_user_password, user)
call(users.get_users)
account = call(accounts.create_service_account, new("ServiceAccountCreationRequest", name="ci"))["id"]
call(accounts.regenerate_service_account_secret, account)
call(accounts.get_service_accounts)
role = next(role["id"] for role in call(api.RolesApi(client).get_roles_v1) if role["name"] == "viewer")
rule = new(
    "AccessRuleCreationFields", subjectId="ci", subjectType="app", roleId=role, scopeId=project, scopeType="project"
)
rule = call(rules.create_access_rule, rule)["id"]
call(rules.get_access_rules)
call(rules.delete_access_rule, rule)
call(accounts.delete_service_account_by_id, account)
call(users.delete_user_by_id, user)

meta = {"name": "one", "scope": "project", "projectId": int(project)}
compute, environments = api.ComputeApi(client), api.EnvironmentApi(client)
asset = call(compute.create_compute_asset, new("ComputeCreationRequest", meta=meta, spec={"gpuDevicesRequest": 1}))
call(compute.list_compute_assets)
call(compute.delete_compute_asset_by_id, asset["meta"]["id"])
call(environments.create_environment_asset, new("EnvironmentCreationRequest", meta=meta, spec={"image": "t:1"}))
call(environments.list_environment_assets)
password = new("PasswordCreationRequest", meta=meta, spec={"user": "u", "password": "p"})
call(api.CredentialsApi(client).create_password, password)
nfs = new("NFSCreationRequest", meta=meta, spec={"server": "s", "path": "/a", "mountPath": "/a"})
call(api.NFSApi(client).create_nfs_asset, nfs)
policies = api.PolicyApi(client)
policy = new("TrainingPolicyOverwriteRequestV2", meta=meta, policy={"rules": {"backoffLimit": {"max": 3}}})
call(policies.overwrite_training_policy_v2, training_policy_overwrite_request_v2=policy)
call(policies.get_training_policy_v2, scope="project", project_id=project)
call(policies.list_policies)
call(policies.delete_training_policy, scope="project", project_id=project)

place, spec = {"projectId": project, "clusterId": cluster}, {"image": "t:1", "compute": {"gpuDevicesRequest": 1}}
trainings, workloads = api.TrainingsApi(client), api.WorkloadsApi(client)
training = call(trainings.create_training1, new("TrainingCreationRequest", name="a", spec=spec, **place))["workloadId"]
call(api.WorkspacesApi(client).create_workspace1, new("WorkspaceCreationRequest", name="b", spec=spec, **place))
gang = {**spec, "numWorkers": 1, "distributedFramework": "PyTorch"}
call(api.DistributedApi(client).create_distributed, new("DistributedCreationRequest", name="c", spec=gang, **place))
served = {**spec, "servingPort": {"container": 8000, "protocol": "http"}}
call(api.InferencesApi(client).create_inference1, new("InferenceCreationRequest", name="d", spec=served, **place))
assert len(call(workloads.get_workloads, sort_by="name", limit=10)["workloads"]) == 4
call(workloads.count_workloads)
call(workloads.get_workload, training)
call(api.PodsApi(client).get_workload_pods, training)
call(api.EventsApi(client).get_workload_events, training)
call(api.EventsApi(client).get_workload_history, training)
period = {"start": "2020-01-01T00:00:00Z", "end": "2100-01-01T00:00:00Z"}
call(clusters.get_cluster_metrics, cluster, metric_type=["TOTAL_GPU", "ALLOCATED_GPU"], **period)
call(pools.get_nodepool_metrics, cluster, "default", metric_type=["GPU_QUOTA"], **period)
node = call(nodes.get_tenant_nodes)["nodes"][0]["id"]
call(nodes.get_node_metrics, node, metric_type=["GPU_UTILIZATION_PER_GPU"], **period)
call(projects.get_project_metrics, project, metric_type=["GPU_ALLOCATION"], **period)
call(departments.get_department_metrics, department, metric_type=["GPU_ALLOCATION"], **period)
call(workloads.get_workload_metrics, training, metric_type=["POD_COUNT"], **period)
assert call(nodes.get_node_telemetry, telemetry_type="TOTAL_GPUS", group_by=["Node"])["values"]
call(projects.get_projects_telemetry, telemetry_type="GPU_QUOTA")
call(departments.get_departments_telemetry, telemetry_type="GPU_QUOTA")
assert call(workloads.get_workloads_telemetry, telemetry_type="WORKLOADS_COUNT")["values"][0]["value"] == "4"
for verb in (trainings.get_training, trainings.suspend_training, trainings.resume_training, trainings.delete_training):
    call(verb, training)
call(api.AuditLogsApi(client).get_audit_logs, start="2020-01-01T00:00:00Z", end="2100-01-01T00:00:00Z")
