# The quick start, on one pod with no GPU. The overlays change the entrypoint, the image and the sizes.
# The chart in k8s/chart gives the same job with its default values, and a test holds the two together.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: verbatim
spec:
  # A retry waits for the lock for longer than the last try's pods may take to save.
  entrypoint: >-
    python -m verbatim train /app/configs/quickstart.yaml run.dir=/runs/quickstart
    run.lock_timeout_s=1200 metrics.host=0.0.0.0 metrics.port=9464 metrics.linger_s=45
  # Each retry is a new cluster, on which the same entrypoint resumes. An eviction uses one up.
  backoffLimit: 20
  # If the operator cannot reach the head for some minutes, it fails the job for good. If the submitter fails before that,
  # it retries the job. So the submitter gets no second try of its own, and its probe ends it once the head is gone.
  submissionMode: K8sJobMode
  submitterConfig: {backoffLimit: 0}
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 5
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: verbatim:cpu
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # It follows the log over a connection with no heartbeat, so it would not notice a node that vanished.
          livenessProbe:
            exec:
              command: [bash, -c, 'ray job status --address "http://$RAY_DASHBOARD_ADDRESS" "$RAY_JOB_SUBMISSION_ID"']
            initialDelaySeconds: 60
            periodSeconds: 30
            timeoutSeconds: 25
            failureThreshold: 4
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "1", memory: 1Gi}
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
          labels: {app.kubernetes.io/part-of: verbatim, app.kubernetes.io/instance: verbatim}
        spec:
          terminationGracePeriodSeconds: 900  # to finish a step and save
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            # Many drivers ignore this on a volume that many nodes write. k8s/volume-owner.yaml is for those.
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: verbatim:cpu
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              lifecycle:
                preStop:
                  exec:
                    command: [/app/k8s/pre-stop]
              env:
                - {name: HF_HOME, value: /runs/.huggingface}
                # After `ray job stop`, the time to finish a step and save. Ray's default is 3 s.
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "900"}
                # Prometheus does not have the token, which is new for each cluster.
                - {name: RAY_AUTH_SKIP_METRICS, value: "1"}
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
