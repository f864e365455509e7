# TLS for the servers, and for every Job with the label shardwire/client=true. It needs a Secret
# named shardwire-tls with tls.crt, tls.key and ca.crt. Clients get only ca.crt.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: server.yaml
  - path: client.yaml
    target: {kind: Job, labelSelector: shardwire/client=true}
