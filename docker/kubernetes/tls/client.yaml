apiVersion: batch/v1
kind: Job
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: trainer
          env:
            - {name: SHARDWIRE_TLS, value: "1"}
            - {name: SHARDWIRE_TLS_CA, value: /etc/shardwire/tls/ca.crt}
          volumeMounts:
            - {name: tls, mountPath: /etc/shardwire/tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: shardwire-tls
            items:
              - {key: ca.crt, path: ca.crt}
