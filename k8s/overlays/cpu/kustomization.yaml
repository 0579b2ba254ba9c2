# The quick start on four cores.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images:
  - {name: verbatim, newName: verbatim, newTag: cpu}  # your registry, and a new tag for each build
patches:
  - target: {kind: RayJob}
    patch: |-
      - {op: replace, path: /metadata/name, value: verbatim-cpu}
replacements:  # the dashboard and the alerts tell jobs apart by this label
  - source: {kind: RayJob, fieldPath: metadata.name}
    targets:
      - select: {kind: RayJob}
        fieldPaths:
          - spec.rayClusterSpec.headGroupSpec.template.metadata.labels.[app.kubernetes.io/instance]
