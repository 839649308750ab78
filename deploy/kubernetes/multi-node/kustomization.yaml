# Each replica is a LeaderWorkerSet group of `size` pods with GPUS GPUs each. TP must be size times GPUS.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../common
  - leader-worker-set.yaml
images:
  - {name: mekong, newName: mekong, newTag: latest}
configMapGenerator:
  - name: mekong
    envs: [settings.env]
generatorOptions:
  disableNameSuffixHash: true
replacements:
  - source: {kind: ConfigMap, name: mekong, fieldPath: data.GPUS}
    targets:
      - select: {kind: LeaderWorkerSet}
        fieldPaths:
          - spec.leaderWorkerTemplate.leaderTemplate.spec.containers.0.resources.limits.[nvidia.com/gpu]
          - spec.leaderWorkerTemplate.workerTemplate.spec.containers.0.resources.limits.[nvidia.com/gpu]
