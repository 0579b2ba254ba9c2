# It needs the Prometheus Operator. Applied once, it serves every job in the namespace.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [podmonitor.yaml, rules.yaml]
labels:
  - pairs: {release: prometheus}  # what your Prometheus selects monitors and rules by
configMapGenerator:
  - name: verbatim-dashboard
    files: [verbatim.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}  # what Grafana's sidecar looks for
replacements:
  - source: {kind: PrometheusRule, fieldPath: metadata.annotations.verbatim/runbook}
    targets:
      - select: {kind: PrometheusRule}
        fieldPaths: [spec.groups.*.rules.*.annotations.runbook_url]
        options: {delimiter: "#", index: 0}
