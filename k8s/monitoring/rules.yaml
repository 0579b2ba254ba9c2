apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: verbatim
  annotations:
    # Where your people can read docs/kubernetes.md. The kustomization puts it into every runbook_url.
    verbatim/runbook: https://example.com/verbatim/docs/kubernetes.md
spec:
  groups:
    - name: verbatim
      rules:
        - alert: VerbatimDeadSignal
          expr: verbatim_dead_signal == 1
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.run }}: no group's rewards differ, so nothing is being learned"
            runbook: docs/kubernetes.md#dead-signal
            runbook_url: https://example.com/verbatim/docs/kubernetes.md#dead-signal
        - alert: VerbatimStalledStep
          # Five times its longest recent step, and at least 15 minutes. Before the first step there is no length.
          expr: |
            time() - verbatim_last_progress_timestamp_seconds > 900
            unless time() - verbatim_last_progress_timestamp_seconds < 5 * max_over_time(verbatim_step_duration_seconds[6h])
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }}: no step has ended for much longer than usual"
            runbook: docs/kubernetes.md#stalled-step
            runbook_url: https://example.com/verbatim/docs/kubernetes.md#stalled-step
        - alert: VerbatimLogprobGap
          # A step that trains nothing measures no gap, and should not end the alert.
          expr: |
            max by (namespace, instance, run) (
              last_over_time(verbatim_logprob_gap_mean[10m]) > 0.7 * last_over_time(verbatim_logprob_gap_limit[10m])
              or verbatim_probe_logprob_gap_mean > 0.7 * last_over_time(verbatim_logprob_gap_limit[10m])
              or max_over_time(verbatim_failures_total{cause="logprob_gap"}[30m]) > 0
            )
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.run }}: the gap between sampler and learner is near its limit, or has ended the run"
            runbook: docs/kubernetes.md#logprob-gap
            runbook_url: https://example.com/verbatim/docs/kubernetes.md#logprob-gap
        - alert: VerbatimRewardErrors
          expr: |
            increase(verbatim_reward_errors_total[30m]) > 0
            and ignoring (reward) avg_over_time(verbatim_unscored_ratio[30m]) > 0.05
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.run }}: the reward {{ $labels.reward }} fails, and over 5% of completions are unscored"
            runbook: docs/kubernetes.md#reward-errors
            runbook_url: https://example.com/verbatim/docs/kubernetes.md#reward-errors
        - alert: VerbatimFingerprintMismatch
          expr: max by (namespace, instance, run) (max_over_time(verbatim_failures_total{cause="fingerprint"}[30m])) > 0
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }}: it ended because a process or a checkpoint has another tokenizer"
            runbook: docs/kubernetes.md#fingerprint-mismatch
            runbook_url: https://example.com/verbatim/docs/kubernetes.md#fingerprint-mismatch
        - alert: VerbatimRestartLoop
          # A retry of the whole job is a new pod, whose counters start from 0. So the run's pods are counted too.
          expr: |
            max by (namespace, instance, run) (increase(verbatim_restarts_total{component=~"run|rollout|tokenizer"}[1h])) > 2.5
            or count by (namespace, instance, run) (count_over_time(verbatim_planned_steps[1h])) > 2
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }}: its processes have been restarted again and again within an hour"
            runbook: docs/kubernetes.md#restart-loop
            runbook_url: https://example.com/verbatim/docs/kubernetes.md#restart-loop
        - alert: VerbatimRetryLoop
          # Each try has a head pod, which is a target even if the command fails before it serves any metric.
          expr: count by (namespace, instance) (count_over_time(up{endpoint="verbatim"}[6h])) > 3
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.instance }}: the job has been tried {{ $value }} times within six hours"
            runbook: docs/kubernetes.md#retry-loop
            runbook_url: https://example.com/verbatim/docs/kubernetes.md#retry-loop
        - alert: VerbatimJobDead
          # It served metrics within six hours, has served none for 30 minutes, and its last try did not finish.
          expr: |
            max by (namespace, instance, run) (max_over_time(verbatim_last_progress_timestamp_seconds[6h]))
            unless max by (namespace, instance, run) (count_over_time(verbatim_last_progress_timestamp_seconds[30m]))
            unless max by (namespace, instance, run) (max_over_time(verbatim_finished_timestamp_seconds[6h]))
              >= max by (namespace, instance, run) (max_over_time(verbatim_last_progress_timestamp_seconds[6h]))
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }}: it has not finished, and has been gone for 30 minutes"
            runbook: docs/kubernetes.md#dead-job
            runbook_url: https://example.com/verbatim/docs/kubernetes.md#dead-job
