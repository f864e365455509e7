# A dataset that needs no storage: each pod packs the same files of the image for itself.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: pack.yaml
configMapGenerator:
  - name: shardwire
    behavior: replace
    files: [datasets.toml]
