apiVersion: v1
kind: Service
metadata:
  name: mekong-api
spec:
  selector:
    app.kubernetes.io/name: mekong
    app.kubernetes.io/component: coordinator
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
