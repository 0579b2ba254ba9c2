apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: verbatim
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
        - alert: VerbatimStalledStep
          # Five times its longest recent step, and at least 15 minutes. Before the first step there is no length.
          expr: |
            time() - verbatim_last_progress_timestamp_seconds > 900
            unless time() - verbatim_last_progress_timestamp_seconds < 5 * max_over_time(verbatim_step_duration_seconds[6h])
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }}: no step has ended for much longer than usual"
            runbook: docs/kubernetes.md#stalled-step
        - alert: VerbatimLogprobGap
          expr: |
            max by (namespace, run) (
              verbatim_logprob_gap_mean > 0.7 * verbatim_logprob_gap_limit
              or verbatim_probe_logprob_gap_mean > 0.7 * verbatim_logprob_gap_limit
              or max_over_time(verbatim_failures_total{cause="logprob_gap"}[30m]) > 0
            )
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.run }}: the gap between sampler and learner is near its limit, or has ended the run"
            runbook: docs/kubernetes.md#logprob-gap
        - alert: VerbatimRewardErrors
          expr: |
            increase(verbatim_reward_errors_total[30m]) > 0
            and ignoring (reward) avg_over_time(verbatim_unscored_ratio[30m]) > 0.05
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.run }}: the reward {{ $labels.reward }} fails, and over 5% of completions are unscored"
            runbook: docs/kubernetes.md#reward-errors
        - alert: VerbatimFingerprintMismatch
          expr: max by (namespace, run) (max_over_time(verbatim_failures_total{cause="fingerprint"}[30m])) > 0
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }}: it ended because a process or a checkpoint has another tokenizer"
            runbook: docs/kubernetes.md#fingerprint-mismatch
        - alert: VerbatimRestartLoop
          # A retry of the whole job is a new pod, whose counters start from 0. So the run's pods are counted too.
          expr: |
            max by (namespace, run) (increase(verbatim_restarts_total{component=~"run|rollout|tokenizer"}[1h])) > 2.5
            or count by (namespace, run) (count_over_time(verbatim_planned_steps[1h])) > 2
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }}: its processes have been restarted again and again within an hour"
            runbook: docs/kubernetes.md#restart-loop
