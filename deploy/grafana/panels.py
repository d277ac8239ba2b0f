"""The kinds of panel and query that the dashboard is made of."""

from itertools import count
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = models.DataSourceRef(type_val="prometheus", uid="prometheus")
SHARE, RATE, SECONDS = "percentunit", "cps", "s"

Panel = stat.Panel | table.Panel | timeseries.Panel
Queries = dict[str, str]  # by legend

ids = count(1)


def series(name: str, also: str = "") -> str:
    return f'tallybayes_{name}{{model="$model"{also}}}'


def shared(name: str, by: str = "model", also: str = "") -> str:
    """Every replica reports the same figure, read from Redis."""
    return f"max by ({by}) ({series(name, also)})"


def shared_rate(name: str, by: str = "model") -> str:
    return f"max by ({by}) (rate({series(name)}[$__rate_interval]))"


def rate(name: str, by: str = "model") -> str:
    """Each replica counts its own work."""
    return f"sum by ({by}) (rate({series(name)}[$__rate_interval]))"


def quantiles(name: str) -> Queries:
    """From the replicas that show this model's details, and so every bucket."""
    each = f"rate({series(name + '_bucket')}[$__rate_interval])"
    buckets = f"sum by (le) ({each} unless on (instance) {series('detailed')} == 0)"
    return {f"p{p}": f"histogram_quantile({p / 100}, {buckets})" for p in (50, 99)}


def by_feature(name: str) -> Queries:
    share = f"{rate(name, 'role, feature')} / on (role) group_left {rate('rows_total', 'role')}"
    return {"{{feature}} ({{role}})": share}


def described(panel: Panel, title: str, about: str, unit: str, queries: Queries) -> Panel:
    panel.id(next(ids)).title(title).description(about).unit(unit).datasource(SOURCE)
    for ref, (legend, expr) in zip(ascii_uppercase, queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(ref).expr(expr).legend_format(legend)
        if isinstance(panel, table.Panel):
            query.format(PromQueryFormat.TABLE)
        panel.with_target(query.range() if isinstance(panel, timeseries.Panel) else query.instant())
    return panel


def figure(title: str, about: str, unit: str, expr: str, *steps: str | float) -> Panel:
    """`steps` are colours, with the value between each and the next."""
    bounds = zip([None, *steps[1::2]], steps[::2] or ["text"], strict=True)
    thresholds = dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE)
    panel = (
        stat.Panel()
        .span(4)
        .height(4)
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(thresholds.steps([models.Threshold(value, color) for value, color in bounds]))
    )
    return described(panel, title, about, unit, {title: expr})


def graph(title: str, about: str, unit: str, queries: Queries, width: int = 8) -> Panel:
    legend = common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM)
    panel = (
        timeseries.Panel()
        .span(width)
        .height(8)
        .axis_soft_min(0)
        .show_points(kinds.VisibilityMode.NEVER)
        .legend(legend.display_mode(kinds.LegendDisplayMode.LIST))
        .tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI))
    )
    return described(panel, title, about, unit, queries)


def by_model(title: str, about: str, columns: dict[str, tuple[str, str]]) -> Panel:
    """A table with a row for each model. Each column has a unit and a query."""
    names = {f"Value #{ref}": name for ref, name in zip(ascii_uppercase, columns, strict=False)}
    steps = {"merge": {}, "organize": {"excludeByName": {"Time": True}, "renameByName": names}}
    link = {"title": "Show this model", "url": "/d/tallybayes?var-model=${__value.raw}"}
    panel = table.Panel().span(24).height(8)
    panel.override_by_name("model", [models.DynamicConfigValue("links", [link])])
    for step, options in steps.items():
        panel.with_transformation(models.DataTransformerConfig(step, options=options))
    for name, (unit, _) in columns.items():
        panel.override_by_name(name, [models.DynamicConfigValue("unit", unit)])
    return described(panel, title, about, "short", {n: expr for n, (_, expr) in columns.items()})
