# For the Prometheus Operator, and for Grafana's dashboard sidecar.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - pod-monitor.yaml
configMapGenerator:
  - name: mekong-dashboard
    files: [mekong.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
