"""Whether a server is fit to hold a model. Uses INFO alone, as managed services forbid CONFIG."""

from tallybayes.errors import SetupError
from tallybayes.store.keys import Store


def check_server(store: Store, allow_eviction: bool) -> list[str]:
    """Raise if the server could lose counters unseen. Returns warnings."""
    where = f"Redis at {store.link.address}"
    store.link.call("EXISTS", store.key("meta"))  # fails on a wrong password; finds the right node
    try:
        lines = store.link.call("INFO").decode(errors="replace").splitlines()
    except SetupError:
        return [f"{where} does not answer INFO, so its version and settings were not checked"]
    info = dict(line.split(":", 1) for line in lines if ":" in line)

    version = info.get("redis_version", "7")
    if int(version.partition(".")[0]) < 7:
        raise SetupError(f"{where} is version {version}; tallybayes needs 7.0 or later")
    warnings = []
    policy = info.get("maxmemory_policy", "")
    if policy.startswith("allkeys"):
        problem = f"{where} has maxmemory-policy {policy}, which can drop counters and events"
        if not allow_eviction:
            raise SetupError(f"{problem}; set it to noeviction, or pass --allow-eviction")
        warnings.append(problem)
    if info.get("aof_enabled") == "0":
        warnings.append(
            f"{where} has AOF persistence off (appendonly no): "
            "a crash loses all that was learned since its last snapshot, if it takes any"
        )
    return warnings
