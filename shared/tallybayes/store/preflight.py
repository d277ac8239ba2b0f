"""Whether a server is fit to hold a model. Uses INFO alone, as managed services forbid CONFIG."""

from collections.abc import Mapping

from tallybayes.errors import SetupError
from tallybayes.store.connection import Link

_NEARLY_FULL = 0.9  # of maxmemory


def read_info(link: Link, *sections: str) -> dict[str, str]:
    """Empty where the server will not say."""
    try:
        lines = link.call("INFO", *sections).decode(errors="replace").splitlines()
    except SetupError:
        link.call("TIME")  # fails if the cause was a wrong password
        return {}
    return dict(line.split(":", 1) for line in lines if ":" in line)


def is_nearly_full(info: Mapping[str, str]) -> bool:
    return 0 < _NEARLY_FULL * int(info.get("maxmemory", 0)) < int(info.get("used_memory", 0))


def check_server(info: Mapping[str, str], address: object, allow_eviction: bool) -> list[str]:
    """Raise if the server could lose counters unseen. Returns warnings."""
    where = f"Redis at {address}"
    if not info:
        return [f"{where} does not answer INFO, so its version and settings were not checked"]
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
    if policy.startswith("volatile"):
        warnings.append(
            f"{where} has maxmemory-policy {policy}: when it is full it can drop replies that "
            "nobody has read yet, and make an import fail; noeviction is safer"
        )
    if info.get("aof_enabled") == "0":
        warnings.append(
            f"{where} has AOF persistence off (appendonly no): "
            "a crash loses all that was learned since its last snapshot, if it takes any"
        )
    return warnings
