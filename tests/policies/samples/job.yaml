apiVersion: batch/v1
kind: Job
metadata:
  name: tune
  namespace: runai-p
  labels:
    priorityClassName: medium
spec:
  backoffLimit: 2
  template:
    metadata:
      labels:
        team: speech
      annotations:
        gpu-fraction: "0.25"
    spec:
      schedulerName: runai-scheduler
      restartPolicy: Never
      terminationGracePeriodSeconds: 45
      nodeSelector:
        rack: a1
      tolerations:
        - {key: dedicated, operator: Equal, value: speech, effect: NoSchedule}
      securityContext:
        runAsUser: 1200
        supplementalGroups: [20, 30]
      containers:
        - name: main
          image: registry.example/speech/tuner:3
          command: [python, tune.py]
          args: [--rate, "0.001", two words]
          workingDir: /code
          env:
            - {name: EPOCHS, value: "10"}
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources:
            requests: {cpu: 1500m}
            limits: {cpu: "4", memory: 8Gi}
          readinessProbe:
            httpGet: {path: /ready, port: 8080}
            periodSeconds: 5
          securityContext:
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
