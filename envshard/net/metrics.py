"""Reads what a shard publishes for Prometheus."""

from prometheus_client.parser import text_string_to_metric_families

from envshard.net.http import Route


def read_metrics(route: Route) -> dict[str, float]:
    """Values by name. A `sign` or `cause` label joins the name: `episodes_lost_total:shard`."""
    families = text_string_to_metric_families(route.get("/metrics").decode())
    found = {}
    for sample in (sample for family in families for sample in family.samples):
        name, kind = sample.name.removeprefix("envshard_"), sample.labels.get("sign")
        kind = kind or sample.labels.get("cause")
        found[f"{name}:{kind}" if kind else name] = sample.value
    return found
