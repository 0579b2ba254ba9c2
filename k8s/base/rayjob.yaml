# The quick start, on one pod with no GPU. The overlays change the entrypoint, the image and the sizes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: verbatim
spec:
  entrypoint: >-
    python -m verbatim train /app/configs/quickstart.yaml run.dir=/runs/quickstart
    metrics.host=0.0.0.0 metrics.port=9464 metrics.linger_s=45
  submissionMode: HTTPMode  # the default adds a pod, which has no security context
  # Each retry is a new cluster, on which the same entrypoint resumes from the volume.
  backoffLimit: 3
  preRunningDeadlineSeconds: 1800
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams:
        # It lies in /dev/shm, which counts against the memory limit. Two buckets of weights take 0.54 GB.
        object-store-memory: "2000000000"
        disable-usage-stats: "true"
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: verbatim}
        spec:
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: verbatim:cpu
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              env:
                - {name: HF_HOME, value: /runs/.huggingface}
                # After `ray job stop`, the time to finish a step and save. Ray's default is 3 s.
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "900"}
              envFrom:
                - secretRef: {name: verbatim, optional: true}  # HF_TOKEN, WANDB_API_KEY
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: metrics, containerPort: 8080}  # Ray's own
                - {name: verbatim, containerPort: 9464}
              resources:
                requests: {cpu: "4", memory: 12Gi}
                limits: {cpu: "4", memory: 12Gi}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: verbatim-runs}
