# For `promtool test rules`. Each case has runs that must fire and runs that must not.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'verbatim_dead_signal{run="dead"}', values: "0 0 1x60"}
      - {series: 'verbatim_dead_signal{run="fine"}', values: "0x62"}

      - {series: 'verbatim_last_progress_timestamp_seconds{run="stuck"}', values: "0x62"}
      - {series: 'verbatim_step_duration_seconds{run="stuck"}', values: "60x62"}
      - {series: 'verbatim_last_progress_timestamp_seconds{run="never-began"}', values: "0x62"}
      - {series: 'verbatim_last_progress_timestamp_seconds{run="slow"}', values: "0x62"}
      - {series: 'verbatim_step_duration_seconds{run="slow"}', values: "1500x62"}
      - {series: 'verbatim_last_progress_timestamp_seconds{run="fine"}', values: "0+60x62"}

      - {series: 'verbatim_logprob_gap_mean{run="near"}', values: "0.04x62"}
      - {series: 'verbatim_logprob_gap_limit{run="near"}', values: "0.05x62"}
      - {series: 'verbatim_probe_logprob_gap_mean{run="probed"}', values: "0.04x62"}
      - {series: 'verbatim_logprob_gap_limit{run="probed"}', values: "0.05x62"}
      - {series: 'verbatim_logprob_gap_mean{run="fine"}', values: "0.01x62"}
      - {series: 'verbatim_logprob_gap_limit{run="fine"}', values: "0.05x62"}
      - {series: 'verbatim_failures_total{run="ended",cause="logprob_gap"}', values: "0x10 1 stale"}
      - {series: 'verbatim_failures_total{run="ended",cause="fingerprint"}', values: "0x11 stale"}
      - {series: 'verbatim_failures_total{run="swapped",cause="fingerprint"}', values: "0x10 1 stale"}

      - {series: 'verbatim_reward_errors_total{run="failing",reward="judge"}', values: "0+5x62"}
      - {series: 'verbatim_reward_errors_total{run="failing",reward="f1"}', values: "0x62"}
      - {series: 'verbatim_unscored_ratio{run="failing"}', values: "0.2x62"}
      - {series: 'verbatim_reward_errors_total{run="fine",reward="judge"}', values: "0x10 1x52"}
      - {series: 'verbatim_unscored_ratio{run="fine"}', values: "0.001x62"}

      - {series: 'verbatim_restarts_total{run="looping",component="rollout"}', values: "0x5 1x5 2x5 3x45"}
      - {series: 'verbatim_restarts_total{run="fine",component="rollout"}', values: "0x5 1x57"}
      - {series: 'verbatim_restarts_total{run="fine",component="reward"}', values: "0+1x62"}
      - {series: 'verbatim_planned_steps{run="retried",pod="a"}', values: "9x3 stale"}
      - {series: 'verbatim_planned_steps{run="retried",pod="b"}', values: "_x6 9x3 stale"}
      - {series: 'verbatim_planned_steps{run="retried",pod="c"}', values: "_x12 9x50"}
    promql_expr_test:
      - expr: count by (alertname, run) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {value: 1, labels: '{alertname="VerbatimDeadSignal",run="dead"}'}
          - {value: 1, labels: '{alertname="VerbatimStalledStep",run="stuck"}'}
          - {value: 1, labels: '{alertname="VerbatimStalledStep",run="never-began"}'}
          - {value: 1, labels: '{alertname="VerbatimLogprobGap",run="near"}'}
          - {value: 1, labels: '{alertname="VerbatimLogprobGap",run="probed"}'}
          - {value: 1, labels: '{alertname="VerbatimLogprobGap",run="ended"}'}
          - {value: 1, labels: '{alertname="VerbatimFingerprintMismatch",run="swapped"}'}
          - {value: 1, labels: '{alertname="VerbatimRewardErrors",run="failing"}'}
          - {value: 1, labels: '{alertname="VerbatimRestartLoop",run="looping"}'}
          - {value: 1, labels: '{alertname="VerbatimRestartLoop",run="retried"}'}
