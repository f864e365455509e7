apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shardwire
spec:
  # Less than SHARDWIRE_REPLICAS, so that every shard keeps a holder.
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: shardwire
