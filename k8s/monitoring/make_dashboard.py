"""Builds the dashboard with Grafana's SDK: python k8s/monitoring/make_dashboard.py > k8s/monitoring/dashboard.json"""

import re

from grafana_foundation_sdk.builders import dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, DataSourceRef, VariableRefresh

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
JOB = "{{run}} ({{namespace}} {{instance}})"
SHARE, SECONDS, PLAIN = "percentunit", "s", "short"

# Each row's panels: the title, the unit, and each query by its legend.
ROWS = {
    "Reward variance: what GRPO learns from": [
        ("Variance within groups", PLAIN, {"": "verbatim_reward_variance_within_groups"}),
        ("Flat groups", SHARE, {"": "verbatim_frac_reward_zero_std"}),
        ("Variance within groups, by reward", PLAIN, {"{{reward}}": "verbatim_function_reward_variance_within_groups"}),
        ("Reward", PLAIN, {"training": "verbatim_reward_mean", "held out": "verbatim_eval_reward_mean"}),
        ("Mean, by reward", PLAIN, {"{{reward}}": "verbatim_function_reward_mean"}),
        ("Reward errors", PLAIN, {"{{reward}}": "verbatim_reward_errors_total"}),
    ],
    "Tokens": [
        ("Completions with each tag", SHARE, {"{{tag}}": "verbatim_tag_ratio"}),
        (
            "Drift: what encoding again would change",
            SHARE,
            {"turns": "verbatim_drift_completions_ratio", "tokens": "verbatim_drift_tokens_ratio"},
        ),
        ("Completions cut off", SHARE, {"": "verbatim_truncated_ratio"}),
    ],
    "Sampler and learner": [
        (
            "Logprob gap",
            "sci",
            {
                "trained tokens": "verbatim_logprob_gap_mean",
                "probe": "verbatim_probe_logprob_gap_mean",
                "limit": "verbatim_logprob_gap_limit",
            },
        ),
        (
            "Staleness in steps",
            PLAIN,
            {"mean": "verbatim_staleness_steps_mean", "most": "verbatim_staleness_steps_max"},
        ),
        ("Gradient norm", PLAIN, {"": "verbatim_gradient_norm"}),
    ],
    "Speed and health": [
        ("Sampled tokens a second", PLAIN, {"": "verbatim_sampled_tokens_per_second"}),
        (
            "Time split",
            SECONDS,
            {"{{phase}}": "verbatim_phase_duration_seconds", "step": "verbatim_step_duration_seconds"},
        ),
        ("Restarts", PLAIN, {"{{component}}": "verbatim_restarts_total"}),
        ("Progress", PLAIN, {"done": "verbatim_step", "planned": "verbatim_planned_steps"}),
        ("Completion length", PLAIN, {"": "verbatim_completion_tokens_mean"}),
        ("The learner's peak memory", "bytes", {"": "verbatim_learner_peak_memory_bytes"}),
    ],
}


def panel(title, unit, queries):
    built = timeseries.Panel().title(title).unit(unit).datasource(SOURCE).span(8).height(8)
    for name, (legend, metric) in zip("ABCDEF", queries.items(), strict=False):
        # Each job has a line of its own. The PodMonitor names the instance after the job, so that retries share one.
        labels = ", ".join(["namespace", "instance", "run", *re.findall(r"{{(\w+)}}", legend)])
        query = prometheus.Dataquery().expr(f'max by ({labels}) ({metric}{{run=~"$run"}})').ref_id(name)
        built.with_target(query.legend_format(f"{JOB} {legend}".strip()))
    return built


def build():
    runs = dashboard.QueryVariable("run").query("label_values(verbatim_planned_steps, run)").datasource(SOURCE)
    board = (
        dashboard.Dashboard("Verbatim")
        .uid("verbatim")
        .refresh("30s")
        .time("now-6h", "now")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(runs.multi(True).include_all(True).refresh(VariableRefresh.ON_TIME_RANGE_CHANGED))
    )
    for title, panels in ROWS.items():
        board.with_row(dashboard.Row(title))
        for parts in panels:
            board.with_panel(panel(*parts))
    return JSONEncoder(sort_keys=True, indent=1).encode(board.build())


if __name__ == "__main__":
    print(build())
