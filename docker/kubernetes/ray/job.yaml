# The trainer runs on the head, and the pool's actors on the workers, one for each of their CPUs.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardwire-ray
spec:
  entrypoint: python /app/trainer.py shardwire:7470 train --workers 8
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    # Whoever may call Ray can run code in these pods, and so read the servers' token.
    authOptions: {mode: token}
    headGroupSpec:
      # No actor competes with the trainer.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray-head
              image: shardwire-ray
              imagePullPolicy: IfNotPresent
              # Actors read from the servers themselves, so every pod has these and the token.
              env: &env
                - {name: SHARDWIRE_TOKEN_FILE, value: /etc/shardwire/token/token}
                # The token crosses the cluster's network in clear text.
                - {name: SHARDWIRE_TLS, value: "0"}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              resources:
                requests: {cpu: "2", memory: 6Gi}
                limits: {cpu: "2", memory: 6Gi}
              securityContext: &container-security
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: script, mountPath: /app, readOnly: true}
                - &token-mount {name: token, mountPath: /etc/shardwire/token, readOnly: true}
          volumes:
            - name: script
              configMap: {name: shardwire-ray}
            - &token
              name: token
              secret: {secretName: shardwire-token}
    workerGroupSpecs:
      # These may be spot nodes: losing one changes no batch.
      - groupName: pool
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            automountServiceAccountToken: false
            enableServiceLinks: false
            securityContext: *pod-security
            containers:
              - name: ray-worker
                image: shardwire-ray
                imagePullPolicy: IfNotPresent
                env: *env
                resources:
                  requests: {cpu: "4", memory: 6Gi}
                  limits: {cpu: "4", memory: 6Gi}
                securityContext: *container-security
                volumeMounts: [*token-mount]
            volumes: [*token]
