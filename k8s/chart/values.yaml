# The release's name is the job's. These defaults train the quick start on one pod with no GPU.
image: verbatim:cpu

command: train  # or sft, or distill
config: /app/configs/quickstart.yaml  # in the image, which has the checkout at /app, on the volume at /runs, or in S3
overrides: []  # as on the command line, such as [train.steps=500, "model.tags=['<mod>']"]

storage:
  url: ""  # the run's folder in object storage, such as s3://bucket/runs/first. With it, no volume is mounted
  claim: verbatim-runs  # otherwise the run is in /runs/RELEASE on this volume
  group: 1000  # a group that may write to the volume

# Every Ray pod gets this Secret's keys as variables: HF_TOKEN, WANDB_API_KEY, and the AWS_ ones for object storage.
secret: verbatim
env: {}  # further variables, such as AWS_REGION

# The object store lies in /dev/shm, which counts against `memory`. `disk` is for temporary files, and may be "".
head: {cpus: 4, memory: 12Gi, gpus: 0, disk: "", objectStoreGB: 2, nodeSelector: {}, tolerations: []}
workers:
  replicas: 0
  # KubeRay starts a job only when all its workers are up. With this, it waits for so many, and Ray's autoscaler asks
  # for the others, up to `replicas`. Set rollout.min_actors to match.
  minReplicas: null
  cpus: 64
  memory: 512Gi
  gpus: 8
  disk: 100Gi
  objectStoreGB: 8
  nodeSelector: {}
  tolerations: []

retries: 20  # an eviction of the head, or of a pod with a learner rank, uses one up
graceSeconds: 900  # for an evicted pod to finish a step and save
startSeconds: 1800  # for the pods to come up, on each try
