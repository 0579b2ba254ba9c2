apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: verbatim
spec:
  selector:
    matchLabels: {app.kubernetes.io/part-of: verbatim}
  podMetricsEndpoints:
    - {port: verbatim, interval: 15s}  # the run's, on the head
    - {port: metrics, interval: 15s}  # Ray's, on every pod
