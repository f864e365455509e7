# The servers, sample data and a Ray job that transforms it on a pool.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - ../ray
components:
  - ../sample
