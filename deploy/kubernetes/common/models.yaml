# The Hugging Face cache, and any checkpoint folders, at /models in every pod.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mekong-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Ti
