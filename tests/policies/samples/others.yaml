apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: served
  namespace: p
spec:
  replicas: 2
  leaderWorkerTemplate:
    size: 2
    workerTemplate:
      spec:
        affinity:
          nodeAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              nodeSelectorTerms:
                - matchExpressions:
                    - {key: rack, operator: Exists}
        containers:
          - image: server:1
            ports:
              - containerPort: 8000
                hostPort: 30800
                name: http
            readinessProbe:
              tcpSocket:
                port: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mounts
  namespace: p
spec:
  replicas: 2
  template:
    spec:
      imagePullSecrets:
        - name: registry
      containers:
        - image: server:1
          env:
            - name: TOKEN
              valueFrom:
                secretKeyRef:
                  name: hub
                  key: token
          volumeMounts:
            - name: data
              mountPath: /data
            - name: settings
              mountPath: /etc/level
              subPath: level
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: data
        - name: settings
          configMap:
            name: settings
