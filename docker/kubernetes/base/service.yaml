# Headless: the name resolves to every ready server, and the client picks one for each shard.
apiVersion: v1
kind: Service
metadata:
  name: shardwire
  labels:
    app.kubernetes.io/name: shardwire
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: shardwire
  ports:
    - {name: grpc, port: 7470, targetPort: grpc}
    - {name: direct, port: 7471, targetPort: direct}
    - {name: metrics, port: 9470, targetPort: metrics}
