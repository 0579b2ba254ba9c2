{{/* One word of the entrypoint, which a shell reads. */}}
{{- define "verbatim.word" -}}
{{- if regexMatch "^[\\w@%+=:,./-]+$" . }}{{ . }}{{ else }}'{{ replace "'" "'\\''" . }}'{{ end }}
{{- end }}

{{- define "verbatim.unprivileged" -}}
{allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
{{- end }}

{{- define "verbatim.placement" -}}
{{- with .nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with .tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* What the head's group and the workers' have in common. */}}
{{- define "verbatim.group" -}}
{{- $values := .root.Values }}
{{- $limits := dict "cpu" (toString .size.cpus) "memory" .size.memory }}
{{- if .size.gpus }}{{ $_ := set $limits "nvidia.com/gpu" (toString .size.gpus) }}{{ end }}
{{- $requests := deepCopy $limits }}
{{- with .size.disk }}{{ $_ := set $requests "ephemeral-storage" . }}{{ end -}}
rayStartParams:
  object-store-memory: "{{ mul .size.objectStoreGB 1000000000 }}"
  {{- if .isHead }}
  disable-usage-stats: "true"
  {{- end }}
template:
  metadata:
    labels: {app.kubernetes.io/part-of: verbatim, app.kubernetes.io/instance: {{ quote .root.Release.Name }}}
  spec:
    terminationGracePeriodSeconds: {{ int $values.graceSeconds }}
    {{- include "verbatim.placement" .size | nindent 4 }}
    securityContext:
      runAsNonRoot: true
      runAsUser: 1000
      runAsGroup: 1000
      {{- if not $values.storage.url }}
      fsGroup: {{ int $values.storage.group }}
      fsGroupChangePolicy: OnRootMismatch
      {{- end }}
      seccompProfile: {type: RuntimeDefault}
    containers:
      - name: ray
        image: {{ quote $values.image }}
        securityContext: {{ include "verbatim.unprivileged" . }}
        lifecycle:
          preStop:
            exec:
              command: [/app/k8s/pre-stop]
        env:
          {{- if not (or $values.storage.url (hasKey $values.env "HF_HOME")) }}
          - {name: HF_HOME, value: /runs/.huggingface}
          {{- end }}
          - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "{{ int $values.graceSeconds }}"}
          - {name: RAY_AUTH_SKIP_METRICS, value: "1"}
          {{- range $name, $value := $values.env }}
          - {name: {{ quote $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
          {{- end }}
        envFrom:
          - secretRef: {name: {{ quote $values.secret }}, optional: true}
        ports:
          {{- if .isHead }}
          - {name: gcs-server, containerPort: 6379}
          - {name: dashboard, containerPort: 8265}
          {{- end }}
          - {name: metrics, containerPort: 8080}
          {{- if .isHead }}
          - {name: verbatim, containerPort: 9464}
          {{- end }}
        resources:
          requests: {{ toJson $requests }}
          limits: {{ toJson $limits }}
    {{- if not $values.storage.url }}
        volumeMounts:
          - {name: runs, mountPath: /runs}
    volumes:
      - name: runs
        persistentVolumeClaim: {claimName: {{ required "set storage.url or storage.claim" $values.storage.claim | quote }}}
    {{- end }}
{{- end }}
