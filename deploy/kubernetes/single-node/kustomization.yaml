# Each replica is one pod with GPUS GPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../common
  - deployment.yaml
images:
  - {name: mekong, newName: mekong, newTag: latest}
replicas:
  - {name: mekong, count: 1}
configMapGenerator:
  - name: mekong
    envs: [settings.env]
replacements:
  - source: {kind: ConfigMap, name: mekong, fieldPath: data.GPUS}
    targets:
      - select: {kind: Deployment}
        fieldPaths:
          - spec.template.spec.containers.0.resources.limits.[nvidia.com/gpu]
