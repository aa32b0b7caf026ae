# Runs torchrun on four workers with 8 GPUs each. torchrun needs no flags, because Allot sets the
# variables that it reads.
kind: Distributed
name: pretrain
spec:
  distributedFramework: PyTorch
  numWorkers: 4
  image: nvcr.io/nvidia/pytorch:25.06-py3
  command: torchrun train.py
  compute: {gpuDevicesRequest: 8, largeShmRequest: true}
  restartPolicy: OnFailure
  terminationGracePeriodSeconds: 120
---
# An elastic job starts with two workers, grows into idle GPUs, and gives those back when other work
# needs them.
kind: Distributed
name: elastic
spec:
  distributedFramework: PyTorch
  minReplicas: 2
  maxReplicas: 8
  image: nvcr.io/nvidia/pytorch:25.06-py3
  command: torchrun train.py
  compute: {gpuDevicesRequest: 1}
---
# In an MPI job, the master pod runs mpirun. The workers need no command and no SSH server.
kind: Distributed
name: all-reduce
spec:
  distributedFramework: MPI
  numWorkers: 2
  image: nvcr.io/nvidia/pytorch:25.06-py3
  compute: {gpuDevicesRequest: 8}
masterSpec:
  command: mpirun all_reduce_perf_mpi -b 1G -e 8G -f 2
