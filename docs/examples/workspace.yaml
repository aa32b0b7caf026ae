# JupyterLab on half a GPU for 8 hours at a time. `allot workspace open lab` signs you in to it.
kind: Workspace
name: lab
template: jupyter
spec:
  compute: {gpuPortionRequest: 0.5}
  preemptibility: preemptible
  timeLimitSeconds: 28800
  exposedUrls:
    - {container: 8888, authorizedGroups: [vision]}
