# Twenty runs, four at a time, and then one job that reads what they have written.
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
