apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mekong
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: mekong
  policyTypes: [Ingress]
  ingress:
    # The worker port, and the ports that NCCL picks, which nothing else protects.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: mekong
    # Clients and Prometheus: this namespace, and those labelled mekong-client=true.
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels:
              mekong-client: "true"
      ports:
        - port: http
        - port: grpc
