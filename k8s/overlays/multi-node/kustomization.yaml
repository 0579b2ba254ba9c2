# All weights of a 14B model, on two nodes of eight 80 GB GPUs: eight for the learner, and two engines of four.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images:
  - {name: verbatim, newName: verbatim, newTag: gpu}  # your registry, and a new tag for each build
patches:
  - target: {kind: RayJob}
    patch: |-
      - {op: replace, path: /metadata/name, value: verbatim-multi-node}
      - op: replace
        path: /spec/entrypoint
        value: >-
          python -m verbatim train /app/configs/quickstart.yaml run.dir=/runs/multi-node
          model.name=Qwen/Qwen3-14B model.lora=null train.lr=1e-6 train.gradient_checkpointing=true
          train.groups_per_step=64 train.max_staleness=1 train.ranks=8 rollout.actors=2 rollout.tensor_parallel=4
          resources.learner.gpus=1 resources.rollout.gpus=1 resources.timeout_s=1800
          run.lock_timeout_s=1200 metrics.host=0.0.0.0 metrics.port=9464 metrics.linger_s=45
      # The workers are the head's pod with GPUs, so they have its image, volume, user and secrets.
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs
        value:
          - groupName: gpu
            replicas: 2
            minReplicas: 2
            maxReplicas: 2
            rayStartParams: {object-store-memory: "8000000000"}
      - {op: copy, from: /spec/rayClusterSpec/headGroupSpec/template, path: /spec/rayClusterSpec/workerGroupSpecs/0/template}
      - op: replace
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/ports
        value: [{name: metrics, containerPort: 8080}]
      - op: replace
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          # Each engine gathers a version of the weights in the pod's temporary folder.
          requests: {cpu: "64", memory: 512Gi, ephemeral-storage: 100Gi, nvidia.com/gpu: "8"}
          limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
replacements:  # the dashboard and the alerts tell jobs apart by this label
  - source: {kind: RayJob, fieldPath: metadata.name}
    targets:
      - select: {kind: RayJob}
        fieldPaths:
          - spec.rayClusterSpec.headGroupSpec.template.metadata.labels.[app.kubernetes.io/instance]
          - spec.rayClusterSpec.workerGroupSpecs.*.template.metadata.labels.[app.kubernetes.io/instance]
