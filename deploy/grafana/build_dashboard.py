"""Prints the dashboard, built with Grafana's Foundation SDK. `make dashboard` stores it."""

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models
from overview import overview
from panels import (
    RATE,
    SECONDS,
    SHARE,
    SOURCE,
    Panel,
    by_feature,
    figure,
    graph,
    ids,
    quantiles,
    rate,
    series,
    shared,
    shared_rate,
)


def quality() -> list[Panel]:
    accuracy, majority = shared("rolling_accuracy"), shared("rolling_majority_accuracy")
    by_class = {
        "Precision": ("Of the answers of each class, the share that were right.", "precision"),
        "Recall": ("Of the labels of each class, the share that were found.", "recall"),
        "Labels by class": ("The mix of labels in the window.", "label_ratio"),
    }
    answers = rate("answers_total", "class")
    return [
        figure(
            "Accuracy", "Over the window; each row is scored before it is learned.", SHARE, accuracy
        ),
        figure(
            "Lead over majority",
            "Accuracy less that of always giving the commonest label.",
            SHARE,
            f"{accuracy} - {majority}",
            "red",
            0,
            "green",
        ),
        figure(
            "Served accuracy",
            "Of the latest answers that got a label. Needs ids.",
            SHARE,
            shared("served_accuracy"),
        ),
        figure(
            "Backlog age",
            "How long the oldest unfinished entry has waited.",
            SECONDS,
            shared("backlog_age_seconds"),
            "green",
            10,
            "orange",
            60,
            "red",
        ),
        figure(
            "Trainers",
            "Heard from in the last five seconds.",
            "none",
            shared("workers", also=',role="trainer"'),
            "red",
            1,
            "green",
        ),
        figure(
            "Predictors",
            "Heard from in the last five seconds.",
            "none",
            shared("workers", also=',role="predictor"'),
            "red",
            1,
            "green",
        ),
        graph(
            "Rolling accuracy",
            "A useful model stays above both baselines.",
            SHARE,
            {
                "model": accuracy,
                "served answers": shared("served_accuracy"),
                "majority": majority,
                "repeat the last label": shared("rolling_repeat_accuracy"),
                "micro F1 of the tags": shared("micro_f1"),
                "macro F1 of the tags": shared("macro_f1"),
            },
            width=16,
        ),
        graph(
            "Log loss",
            "In nats. It rises first when the model is confidently wrong.",
            "none",
            {"log loss": shared("rolling_log_loss")},
        ),
        *(
            graph(title, about, SHARE, {"{{class}}": shared(f"rolling_{name}", "class")}, width=6)
            for title, (about, name) in by_class.items()
        ),
        graph(
            "Answers by class",
            "The mix of answers served. It should resemble that of labels.",
            SHARE,
            {"{{class}}": f"{answers} / scalar(sum({answers}))"},
            width=6,
        ),
        graph(
            "Unseen values",
            "Rows whose value the model had never met. A jump means changed input.",
            SHARE,
            by_feature("unseen_values_total"),
        ),
        graph(
            "Missing values",
            "Rows that lacked the feature. A jump often means a renamed field.",
            SHARE,
            by_feature("missing_values_total"),
        ),
        graph(
            "Unknown fields",
            "Rows a second with a field that the spec lacks, and the feature that it resembles.",
            "none",
            {"{{field}} {{nearest}}": shared_rate("unknown_fields_total", "field, nearest")},
        ),
        graph(
            "Inconclusive and labelled",
            "Rows with no evidence or low confidence; and answers with an id that got a label.",
            SHARE,
            {
                "inconclusive": shared("rolling_inconclusive_ratio"),
                "got a label": shared("served_labelled_ratio"),
            },
        ),
        graph(
            "Feature weights",
            "How far the model trusts each feature. One that falls has stopped telling the label.",
            "none",
            {
                "{{feature}}": shared("feature_weight", "feature"),
                "the prior": shared("prior_weight"),
            },
            width=16,
        ),
    ]


def routing() -> list[Panel]:
    return [
        graph(
            "Precision and coverage",
            "How many answers are ok, how often those are right, and the cutoff that decides.",
            SHARE,
            {
                "precision": shared("ok_precision"),
                "95% interval, low": shared("ok_precision_low"),
                "95% interval, high": shared("ok_precision_high"),
                "target": shared("target_precision"),
                "coverage": shared("coverage_ratio"),
                "cutoff": shared("cutoff"),
            },
        ),
        graph(
            "Audits and served accuracy",
            "Audits that got a label; and the accuracy of labelled answers, by their status.",
            SHARE,
            {
                "audits returned": shared("audit_return_ratio"),
                "probes": shared("probe_ratio"),
                "ok": shared("served_accuracy_ok"),
                "inconclusive": shared("served_accuracy_inconclusive"),
            },
        ),
        graph(
            "What becomes of ids",
            "A second: audits, default labels, and ids that max_ids dropped too soon.",
            RATE,
            {
                "audits asked": shared_rate("audits_asked_total"),
                "audits returned": shared_rate("audits_returned_total"),
                "default labels": shared_rate("defaulted_total"),
                "evicted early": shared_rate("evicted_early_ids_total"),
            },
        ),
        graph(
            "Review queue",
            "Rows that wait for a label. `tallybayes review` lists them.",
            "short",
            {"waiting": shared("review_waiting")},
            width=12,
        ),
        graph(
            "Oldest row to review",
            "How long the first row of the review queue has waited.",
            SECONDS,
            {"age": shared("review_age_seconds")},
            width=12,
        ),
    ]


def drift() -> list[Panel]:
    return [
        graph(
            "Drift",
            "The short memories' share of the blend. It rises when the past misleads.",
            SHARE,
            {"short memories": shared("short_memory_ratio")},
        ),
        graph(
            "Member weights",
            "What each member counts for in the blend.",
            "none",
            {"{{member}}": shared("member_weight", "member")},
        ),
        graph(
            "Member log loss",
            "How each member would do alone, in nats.",
            "none",
            {"{{member}}": shared("member_log_loss", "member")},
        ),
    ]


def flow() -> list[Panel]:
    return [
        graph(
            "Events",
            "Rows a second, by what became of them.",
            RATE,
            {"{{outcome}}": rate("events_total", "outcome")},
        ),
        graph(
            "Requests",
            "Rows a second, by status. Dropped ones had waited too long.",
            RATE,
            {"{{outcome}}": rate("requests_total", "outcome")},
        ),
        graph(
            "Dead letters",
            "Rejections a second. `tallybayes dead` gives the reasons.",
            RATE,
            {"{{kind}}": rate("dead_letters_total", "kind")},
        ),
        graph(
            "Request latency",
            "From a request's arrival in Redis to its answer.",
            SECONDS,
            quantiles("request_seconds"),
            width=6,
        ),
        graph(
            "Commit time",
            "To send and store one batch.",
            SECONDS,
            quantiles("commit_seconds"),
            width=6,
        ),
        graph(
            "Backlog",
            "Entries unread or pending, each of any number of rows; and labels that are deferred.",
            "short",
            {
                "{{stream}}": shared("backlog_entries", "stream"),
                "deferred": shared("deferred_events"),
            },
            width=6,
        ),
        graph(
            "Waiting times",
            "The age of each stream's oldest unfinished entry, and the mean wait for a label.",
            SECONDS,
            {
                "{{stream}}": shared("backlog_age_seconds", "stream"),
                "label delay": shared("label_delay_seconds"),
            },
            width=6,
        ),
    ]


def health() -> list[Panel]:
    return [
        graph(
            "Workers and Redis",
            "Live workers; whether all reach Redis; whether a fault or a repair stops learning.",
            "none",
            {
                "{{role}}s": shared("workers", "role"),
                "Redis up": f"min({series('redis_up')})",
                "paused": shared("paused"),
                "parent down": shared("parent_down"),
                "held for a repair": shared("held"),
            },
            width=6,
        ),
        graph(
            "Reloads and refusals",
            "Both follow a failover or a takeover. A steady rate means that a worker lags.",
            RATE,
            {
                "reloads ({{role}})": rate("replica_reloads_total", "role"),
                "refused ({{reason}})": rate("refused_commits_total", "reason"),
            },
            width=6,
        ),
        graph(
            "Model size",
            "Counters, remembered ids, and rows in the history.",
            "short",
            {
                "counters": shared("model_cells"),
                "ids": shared("model_ids"),
                "history": shared("history_rows"),
            },
            width=6,
        ),
        graph(
            "Redis memory",
            "Under this model's keys, streams included.",
            "bytes",
            {"memory": shared("model_bytes")},
            width=6,
        ),
    ]


def build() -> str:
    selector = (
        dashboard.QueryVariable("model")
        .label("Model")
        .datasource(SOURCE)
        .query("label_values(tallybayes_redis_up, model)")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )
    board = (
        dashboard.Dashboard("tallybayes")
        .uid("tallybayes")
        .description("Is the model right, keeping up and healthy?")
        .time("now-15m", "now")
        .refresh("5s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(selector)
    )
    rows = {
        "All models": overview,
        "Quality of $model": quality,
        "Quality: routing": routing,
        "Quality: adaptive mode": drift,
        "Flow": flow,
        "Health": health,
    }
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels():
            board.with_panel(panel)
    return JSONEncoder(sort_keys=True, indent=1).encode(board.build())


if __name__ == "__main__":
    print(build())
