# A sweep runs one command 20 times, four at a time, each with its own ALLOT_INDEX. One more job
# then reads what those runs have written.
kind: Training
name: search
spec:
  image: nvcr.io/nvidia/pytorch:25.06-py3
  command: [sh, -c, 'python train.py --seed "$ALLOT_INDEX"']
  compute: {gpuDevicesRequest: 1}
  completions: 20
  parallelism: 4
  timeLimitSeconds: 3600
---
kind: Training
name: compare
spec:
  image: nvcr.io/nvidia/pytorch:25.06-py3
  command: python compare.py
  after: [search]
  autoDeletionTimeAfterCompletionSeconds: 3600
