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
      - {series: 'verbatim_logprob_gap_mean{run="unmeasured-lately"}', values: "0.04x26 stale"}
      - {series: 'verbatim_logprob_gap_limit{run="unmeasured-lately"}', values: "0.05x26 stale"}
      - {series: 'verbatim_logprob_gap_mean{run="recovered"}', values: "0.04x26 0.01x35"}
      - {series: 'verbatim_logprob_gap_limit{run="recovered"}', values: "0.05x62"}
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
          - {value: 1, labels: '{alertname="VerbatimLogprobGap",run="unmeasured-lately"}'}
          - {value: 1, labels: '{alertname="VerbatimLogprobGap",run="probed"}'}
          - {value: 1, labels: '{alertname="VerbatimLogprobGap",run="ended"}'}
          - {value: 1, labels: '{alertname="VerbatimFingerprintMismatch",run="swapped"}'}
          - {value: 1, labels: '{alertname="VerbatimRewardErrors",run="failing"}'}
          - {value: 1, labels: '{alertname="VerbatimRestartLoop",run="looping"}'}
          - {value: 1, labels: '{alertname="VerbatimRestartLoop",run="retried"}'}

  # Jobs whose runs have one name. A timestamp is its sample's own time.
  - interval: 1m
    input_series:
      - {series: 'verbatim_last_progress_timestamp_seconds{run="r",instance="died"}', values: "0+60x10 stale"}
      - {series: 'verbatim_last_progress_timestamp_seconds{run="r",instance="finished"}', values: "0+60x10 stale"}
      - {series: 'verbatim_finished_timestamp_seconds{run="r",instance="finished"}', values: "_x10 600 stale"}
      - {series: 'verbatim_last_progress_timestamp_seconds{run="r",instance="extended",pod="a"}', values: "0+60x10 stale"}
      - {series: 'verbatim_finished_timestamp_seconds{run="r",instance="extended",pod="a"}', values: "_x10 600 stale"}
      - {series: 'verbatim_last_progress_timestamp_seconds{run="r",instance="extended",pod="b"}', values: "_x15 900+60x5 stale"}
      - {series: 'verbatim_last_progress_timestamp_seconds{run="r",instance="resumed",pod="a"}', values: "0+60x10 stale"}
      - {series: 'verbatim_last_progress_timestamp_seconds{run="r",instance="resumed",pod="b"}', values: "_x20 1200+60x42"}
      - {series: 'verbatim_last_progress_timestamp_seconds{run="r",instance="between-tries"}', values: "0+60x45 stale"}

      - {series: 'up{endpoint="verbatim",instance="resumed",pod="a"}', values: "1x10 stale"}
      - {series: 'up{endpoint="verbatim",instance="resumed",pod="b"}', values: "_x20 1x42"}
      - {series: 'up{endpoint="verbatim",instance="never-starts",pod="a"}', values: "0x2 stale"}
      - {series: 'up{endpoint="verbatim",instance="never-starts",pod="b"}', values: "_x5 0x2 stale"}
      - {series: 'up{endpoint="verbatim",instance="never-starts",pod="c"}', values: "_x10 0x2 stale"}
      - {series: 'up{endpoint="verbatim",instance="never-starts",pod="d"}', values: "_x15 0x2 stale"}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {value: 1, labels: '{alertname="VerbatimJobDead",instance="died"}'}
          - {value: 1, labels: '{alertname="VerbatimJobDead",instance="extended"}'}
          - {value: 1, labels: '{alertname="VerbatimRetryLoop",instance="never-starts"}'}
