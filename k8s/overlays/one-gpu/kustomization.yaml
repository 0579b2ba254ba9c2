# A 4B model with LoRA. The learner and vLLM share one GPU of 24 GB or more.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images:
  - {name: verbatim, newName: verbatim, newTag: gpu}  # your registry, and a new tag for each build
patches:
  - target: {kind: RayJob}
    patch: |-
      - {op: replace, path: /metadata/name, value: verbatim-one-gpu}
      - op: replace
        path: /spec/entrypoint
        value: >-
          python -m verbatim train /app/configs/quickstart.yaml run.dir=/runs/one-gpu
          model.name=Qwen/Qwen3-4B train.lr=2e-5 train.gradient_checkpointing=true
          resources.learner.gpus=0.5 resources.rollout.gpus=0.5
          run.lock_timeout_s=1200 metrics.host=0.0.0.0 metrics.port=9464 metrics.linger_s=45
      - op: replace
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/resources
        value:
          requests: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}
          limits: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}
replacements:  # the dashboard and the alerts tell jobs apart by this label
  - source: {kind: RayJob, fieldPath: metadata.name}
    targets:
      - select: {kind: RayJob}
        fieldPaths:
          - spec.rayClusterSpec.headGroupSpec.template.metadata.labels.[app.kubernetes.io/instance]
