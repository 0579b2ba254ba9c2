{{- /* k8s/base/rayjob.yaml gives the reasons for what is set here. */}}
{{- if gt (len .Release.Name) 47 }}{{ fail "KubeRay takes a name of at most 47 characters" }}{{ end }}
{{- $folder := .Values.storage.url | default (print "/runs/" .Release.Name) }}
{{- $words := concat
  (list "python" "-m" "verbatim" .Values.command .Values.config (print "run.dir=" $folder))
  (list (print "run.lock_timeout_s=" (add .Values.graceSeconds 300)))
  (list "metrics.host=0.0.0.0" "metrics.port=9464" "metrics.linger_s=45")
  .Values.overrides }}
{{- $entrypoint := list }}
{{- range $words }}{{ $entrypoint = append $entrypoint (include "verbatim.word" .) }}{{ end }}
{{- $workers := .Values.workers }}
{{- $fewest := kindIs "invalid" $workers.minReplicas | ternary $workers.replicas $workers.minReplicas | int }}
{{- if gt $fewest (int $workers.replicas) }}{{ fail "workers.minReplicas is above workers.replicas" }}{{ end }}
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: {{ quote .Release.Name }}
spec:
  entrypoint: {{ join " " $entrypoint | quote }}
  backoffLimit: {{ int .Values.retries }}
  submissionMode: K8sJobMode
  submitterConfig: {backoffLimit: 0}
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 5
      {{- include "verbatim.placement" .Values.head | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: {{ quote .Values.image }}
          securityContext: {{ include "verbatim.unprivileged" . }}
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
  preRunningDeadlineSeconds: {{ int .Values.startSeconds }}
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      {{- include "verbatim.group" (dict "root" . "size" .Values.head "isHead" true) | nindent 6 }}
    {{- if $workers.replicas }}
    {{- if lt $fewest (int $workers.replicas) }}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      securityContext: {{ include "verbatim.unprivileged" . }}
    {{- end }}
    workerGroupSpecs:
      - groupName: workers
        replicas: {{ $fewest }}
        minReplicas: {{ $fewest }}
        maxReplicas: {{ int $workers.replicas }}
        {{- include "verbatim.group" (dict "root" . "size" $workers "isHead" false) | nindent 8 }}
    {{- end }}
