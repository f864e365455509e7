apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shardwire
spec:
  template:
    spec:
      initContainers:
        - name: sample
          image: shardwire
          imagePullPolicy: IfNotPresent
          args: [pack, --force, --lines, /usr/share/common-licenses, --output, /data/train@12.bagz]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: "1", memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      containers:
        - name: server
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
      volumes:
        - name: data
          emptyDir: {sizeLimit: 64Mi}
