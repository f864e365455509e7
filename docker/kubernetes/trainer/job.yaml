# Two ranks, each of which reads its half of every epoch.
apiVersion: batch/v1
kind: Job
metadata:
  name: shardwire-trainer
  labels:
    shardwire/client: "true"
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shardwire-trainer
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: shardwire
          imagePullPolicy: IfNotPresent
          command: [python, /app/trainer.py]
          args: ["shardwire:7470", train]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: WORLD_SIZE, value: "2"}
            - {name: SHARDWIRE_TOKEN_FILE, value: /etc/shardwire/token/token}
            # The token crosses the cluster's network in clear text. The component `tls` ends that.
            - {name: SHARDWIRE_TLS, value: "0"}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {cpu: "1", memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: script, mountPath: /app, readOnly: true}
            - {name: token, mountPath: /etc/shardwire/token, readOnly: true}
      volumes:
        - name: script
          configMap: {name: shardwire-trainer}
        - name: token
          secret: {secretName: shardwire-token}
