apiVersion: apps/v1
kind: Deployment
metadata:
  name: mekong
spec:
  progressDeadlineSeconds: 3600
  selector:
    matchLabels:
      app.kubernetes.io/name: mekong
  template:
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
          args: [--model, $(MODEL), --tp, $(GPUS), --host, 0.0.0.0]
          envFrom:
            - configMapRef: {name: mekong}
            - secretRef: {name: mekong}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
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
