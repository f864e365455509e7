# A KubeRay job whose transforms run on a pool. It reads from the servers of `base`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - job.yaml
configMapGenerator:
  - name: shardwire-ray
    files: [trainer.py]
    options:
      # kustomize would not write a changed name into a RayJob.
      disableNameSuffixHash: true
