# allot simulate scenario.yaml
# The project vision borrows the whole cluster, until speech wants its half back.
nodes:
  - {name: gpu, count: 2, gpus: 8}
objects:
  - {kind: Project, name: vision, quota: {default: {gpu: {deserved: 8}}}}
  - {kind: Project, name: speech, quota: {default: {gpu: {deserved: 8}}}}
restartCost: 60
steps:
  - at: 0
    runsFor: 7200
    apply: {kind: Training, name: detect, project: vision, spec: {compute: {gpuDevicesRequest: 8}}}
  - at: 60
    runsFor: 7200
    apply: {kind: Training, name: segment, project: vision, spec: {compute: {gpuDevicesRequest: 8}}}
  - at: 1800
    runsFor: 3600
    apply: {kind: Distributed, name: listen, project: speech, spec: {numWorkers: 2, compute: {gpuDevicesRequest: 4}}}
