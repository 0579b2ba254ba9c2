# The quick start on four cores.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base, ../../monitoring]
patches:
  - target: {kind: RayJob}
    patch: |-
      - {op: replace, path: /metadata/name, value: verbatim-cpu}
      - {op: replace, path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/image, value: "verbatim:cpu"}
