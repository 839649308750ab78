apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: mekong
spec:
  replicas: 1
  # The leader is ready only once its workers have joined.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: 2
    # A pod that fails is replaced alone, and the others keep their weights and streams.
    restartPolicy: None
    leaderTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: mekong
          app.kubernetes.io/component: coordinator
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        terminationGracePeriodSeconds: 75
        securityContext:
          runAsNonRoot: true
          fsGroup: 10001
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: mekong
            image: mekong
            command: [mekong, serve]
            args: [--model, $(MODEL), --tp, $(TP), --local-workers, $(GPUS), --host, 0.0.0.0]
            envFrom:
              - configMapRef: {name: mekong}
              - secretRef: {name: mekong}
            ports:
              - {name: http, containerPort: 8000}
              - {name: grpc, containerPort: 50051}
              - {name: workers, containerPort: 50052}
            # Liveness holds while a model downloads and loads, and while a worker is replaced.
            startupProbe: {httpGet: {path: /live, port: http}, periodSeconds: 2, failureThreshold: 30}
            livenessProbe: {httpGet: {path: /live, port: http}, timeoutSeconds: 5}
            readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 1}
            # Lets the Service stop sending requests before the drain refuses them.
            lifecycle: {preStop: {sleep: {seconds: 5}}}
            resources:
              requests: {cpu: "8", memory: 32Gi}
              limits: {nvidia.com/gpu: "1"}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: models, mountPath: /models}
              - {name: shared-memory, mountPath: /dev/shm}
        volumes:
          - {name: models, persistentVolumeClaim: {claimName: mekong-models}}
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
    workerTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: mekong
          app.kubernetes.io/component: worker
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        terminationGracePeriodSeconds: 75
        securityContext:
          runAsNonRoot: true
          fsGroup: 10001
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: mekong
            image: mekong
            # LWS_LEADER_ADDRESS and LWS_WORKER_INDEX give the coordinator and the ranks.
            command: [mekong-worker]
            args: [--processes, $(GPUS)]
            envFrom:
              - configMapRef: {name: mekong}
              - secretRef: {name: mekong}
            # Outlasts the coordinator's drain when the whole group is deleted.
            lifecycle: {preStop: {sleep: {seconds: 70}}}
            resources:
              requests: {cpu: "8", memory: 32Gi}
              limits: {nvidia.com/gpu: "1"}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: models, mountPath: /models}
              - {name: shared-memory, mountPath: /dev/shm}
        volumes:
          - {name: models, persistentVolumeClaim: {claimName: mekong-models}}
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
