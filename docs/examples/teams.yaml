# allot apply -f teams.yaml
kind: Department
name: research
quota:
  default: {gpu: {deserved: 8}}
---
kind: Project
name: vision
department: research
quota:
  default: {gpu: {deserved: 6, limit: 12}}
---
kind: Project
name: speech
department: research
quota:
  default: {rank: high, gpu: {deserved: 2, overQuotaWeight: 3}}
---
kind: Training
name: first
project: vision
spec:
  command: sh -c 'echo training on $CUDA_VISIBLE_DEVICES; sleep 60'
  backoffLimit: 2
  compute:
    gpuDevicesRequest: 2
    cpuMemoryRequest: 16Gi
