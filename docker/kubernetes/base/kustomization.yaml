# The servers. They start once there is a Secret named shardwire-token, with the key "token".
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - statefulset.yaml
  - service.yaml
  - disruption-budget.yaml
configMapGenerator:
  - name: shardwire
    files: [datasets.toml]
    options:
      # Servers follow the file. A name that changed with it would restart them all.
      disableNameSuffixHash: true
