# The servers, sample data and a job that reads it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - ../trainer
components:
  - ../sample
