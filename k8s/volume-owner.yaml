# Gives the volume's top folder to the pods' user. Run it once, if the volume's driver ignores fsGroup.
# It runs as root, so the namespace must not yet enforce the `restricted` standard.
apiVersion: batch/v1
kind: Job
metadata:
  name: verbatim-volume-owner
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: chown
          image: busybox:1.37
          command: [chown, "1000:1000", /runs]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: runs, mountPath: /runs}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: verbatim-runs}
