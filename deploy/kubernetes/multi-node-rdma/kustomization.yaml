# multi-node over InfiniBand or RoCE. The resource's name is the one that the cluster's device plugin offers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../multi-node
configMapGenerator:
  - name: mekong
    behavior: merge
    literals:
      - NCCL_IB_HCA=mlx5
      - NCCL_SOCKET_IFNAME=eth0
patches:
  - target: {kind: LeaderWorkerSet}
    patch: |
      - {op: add, path: /spec/leaderWorkerTemplate/leaderTemplate/spec/containers/0/resources/limits/rdma~1hca, value: "1"}
      - {op: add, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/resources/limits/rdma~1hca, value: "1"}
      - {op: add, path: /spec/leaderWorkerTemplate/leaderTemplate/spec/containers/0/securityContext/capabilities/add, value: [IPC_LOCK]}
      - {op: add, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/securityContext/capabilities/add, value: [IPC_LOCK]}
