defaults:
  createHomeDir: true
  compute:
    cpuCoreLimit: 8
  environmentVariables:
    instances:
      - name: HF_HOME
        value: /tmp/models
rules:
  compute:
    gpuDevicesRequest:
      max: 4
    cpuCoreRequest:
      defaultFrom: {field: compute.cpuCoreLimit, factor: 0.5}
  priorityClass:
    options:
      - value: very-low
      - value: low
  environmentVariables:
    instances:
      locked: [HF_HOME]
  storage:
    hostPath:
      instances:
        canAdd: false
