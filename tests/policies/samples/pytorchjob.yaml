apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: wide
  labels:
    kai.scheduler/queue: p
  annotations:
    kai.scheduler/topology-required-placement: rack
spec:
  runPolicy: {backoffLimit: 3}
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: pytorch
              image: trainer:1
              resources: {limits: {nvidia.com/gpu: 1}}
    Worker:
      replicas: 3
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: pytorch
              image: trainer:1
              args: [--shard]
              resources: {limits: {nvidia.com/gpu: 2}}
