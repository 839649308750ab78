apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: mekong
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: mekong
      app.kubernetes.io/component: coordinator
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: 10s}
