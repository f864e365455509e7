apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shardwire
spec:
  template:
    spec:
      containers:
        - name: server
          env:
            - {name: SHARDWIRE_TLS_CERT, value: /etc/shardwire/tls/tls.crt}
            - {name: SHARDWIRE_TLS_KEY, value: /etc/shardwire/tls/tls.key}
          volumeMounts:
            - {name: tls, mountPath: /etc/shardwire/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: shardwire-tls}
