apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: verbatim
spec:
  selector:
    matchLabels: {app.kubernetes.io/part-of: verbatim}
  podMetricsEndpoints:
    - port: verbatim  # the run's, on the head
      interval: 15s
      # The instance is the job and not the pod's address, so it stays the same across retries.
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_instance], regex: (.+), targetLabel: instance}
    - {port: metrics, interval: 15s}  # Ray's, on every pod
