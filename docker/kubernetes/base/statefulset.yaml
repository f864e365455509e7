apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shardwire
  labels:
    app.kubernetes.io/name: shardwire
spec:
  # Change it together with the number in SHARDWIRE_PART.
  replicas: 3
  serviceName: shardwire
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: shardwire
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shardwire
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9470"
    spec:
      automountServiceAccountToken: false
      # Service links would be variables whose names start with SHARDWIRE_, as settings do.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 55
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: shardwire
      containers:
        - name: server
          image: shardwire
          imagePullPolicy: IfNotPresent
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - {name: SHARDWIRE_PART, value: "$(POD_INDEX)/3"}
            - {name: SHARDWIRE_REPLICAS, value: "2"}
            - {name: SHARDWIRE_CONFIG, value: /etc/shardwire/config/datasets.toml}
            # One bad entry must not keep a restarted pod from serving the other datasets.
            - {name: SHARDWIRE_KEEP_GOING, value: "1"}
            - {name: SHARDWIRE_TOKEN_FILE, value: /etc/shardwire/token/token}
            - {name: SHARDWIRE_LOG_FORMAT, value: json}
            - {name: SHARDWIRE_WORKERS, value: "2"}
            - {name: SHARDWIRE_MEMORY, value: 512MiB}
            - {name: SHARDWIRE_MEMORY_CACHE_SIZE, value: 512MiB}
            - {name: SHARDWIRE_CACHE_SIZE, value: 16GiB}
          envFrom:
            - secretRef: {name: shardwire-s3, optional: true}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: direct, containerPort: 7471}
            - {name: health, containerPort: 7472}
            - {name: metrics, containerPort: 9470}
          # Clients look the name up every 30 s, so a pod serves on until they have found the one
          # that was replaced before it. Not minReadySeconds, which Parallel and drains ignore.
          lifecycle:
            preStop:
              exec: {command: [sleep, "35"]}
          # A first start may have to index every file, and gets 30 minutes.
          startupProbe:
            grpc: {port: 7472}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          readinessProbe:
            grpc: {port: 7472}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          livenessProbe:
            grpc: {port: 7472}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          # docs/operating.md bounds a worker's memory. What is left over caches mapped files.
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # No subPath: Kubernetes never updates a file that is mounted with one.
          volumeMounts:
            - {name: config, mountPath: /etc/shardwire/config, readOnly: true}
            - {name: token, mountPath: /etc/shardwire/token, readOnly: true}
            - {name: cache, mountPath: /var/cache/shardwire}
      volumes:
        - name: config
          configMap: {name: shardwire}
        - name: token
          secret: {secretName: shardwire-token}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        # More than SHARDWIRE_CACHE_SIZE.
        resources:
          requests: {storage: 20Gi}
