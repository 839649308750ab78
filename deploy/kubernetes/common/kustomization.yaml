# What one node and several have in common.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - disruption-budget.yaml
  - models.yaml
  - network-policy.yaml
  - service.yaml
secretGenerator:
  - name: mekong
    envs: [secrets.env]
generatorOptions:
  disableNameSuffixHash: true
