# It holds the runs and the model cache. It is in no overlay, so that deleting a job never deletes them.
# Set storageClassName to one that many nodes can write.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: verbatim-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}  # the multi-node overlay needs 1Ti: three checkpoints of 180 GB, and a fourth being written
