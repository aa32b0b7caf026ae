# A Hugging Face model under vLLM, with up to four replicas, and none while it is idle. To roll out
# a change, edit this file and apply it again.
kind: Inference
name: chat
template: vllm
spec:
  environmentVariables:
    - {name: MODEL, value: Qwen/Qwen3-0.6B}
  preemptibility: preemptible
  autoscaling: {minReplicas: 0, maxReplicas: 4, metric: concurrency, metricThreshold: 32, scaleDownDelaySeconds: 300}
---
# An NVIDIA NIM container. First create two credentials: `ngc`, which holds your NGC API key under
# the name `key`, and `nvcr`, which signs in to the image registry.
kind: Inference
name: llama
template: nim
spec:
  image: nvcr.io/nim/meta/llama-3.1-8b-instruct:latest
  imagePullSecrets: [{name: nvcr}]
  environmentVariables:
    - {name: NGC_API_KEY, secret: {name: ngc, key: key}}
  preemptibility: preemptible
  servingPort: {container: 8000, authorizedGroups: [vision]}
---
# One model on two nodes: a leader, which takes the requests, and one worker.
kind: Inference
name: giant
spec:
  image: docker.io/vllm/vllm-openai:latest
  command: [sh, -c, 'exec ray start --block --address "$LWS_LEADER_ADDRESS:6379"']
  compute: {gpuDevicesRequest: 8, largeShmRequest: true}
  numWorkers: 1
  preemptibility: preemptible
  servingPort: {container: 8000}
leaderSpec:
  command:
    - sh
    - -c
    - ray start --head --port 6379 && exec vllm serve Qwen/Qwen3-235B-A22B -tp 8 -pp 2 --distributed-executor-backend ray
  compute: {gpuDevicesRequest: 8, largeShmRequest: true}
