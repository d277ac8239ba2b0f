"""A real cluster, and a real primary with a standby under Sentinel."""

from random import SystemRandom

import redis

from support.rig import until
from tallybayes_worker.runtime.local_redis import free_port


def server_port():
    """Below the ports of outgoing connections, one of which could take it before the server."""
    return free_port(*SystemRandom().sample(range(20_000, 32_000), 20))


def admin(server, **options):
    return redis.Redis.from_url(server.url, protocol=2, **options)


def producer_url(server):
    """Adds the producer of the model `tickets` that the manual of d16bf84 gives."""
    rule = """
        producer on >PASSWORD resetchannels
        ~tallybayes:{tickets}:events ~tallybayes:{tickets}:requests ~tallybayes:{tickets}:reply:*
        %R~tallybayes:{tickets}:meta %R~tallybayes:{tickets}:workers %R~tallybayes:{tickets}:paused
        +xadd +blpop
        +eval +evalsha +exists +hmget +hgetall +time +xinfo|groups +xlen +xpending +xrange +zrange
    """
    admin(server).execute_command("ACL", "SETUSER", *rule.split())
    return server.url.replace("//", "//producer:PASSWORD@")


def cluster(node, *words):
    with admin(node) as client:
        return client.execute_command(b"CLUSTER", *words)


def start_cluster(start_redis):
    """Returns its URL and its three primaries."""
    buses = [server_port() for _ in range(3)]
    nodes = [start_redis("--cluster-enabled", "yes", "--cluster-port", str(bus)) for bus in buses]
    for n, node in enumerate(nodes):
        cluster(node, "SET-CONFIG-EPOCH", n + 1)
        cluster(node, "ADDSLOTSRANGE", n * 16384 // 3, (n + 1) * 16384 // 3 - 1)
    for node in nodes[1:]:
        cluster(node, "MEET", "127.0.0.1", nodes[0].port, buses[0])
    until(lambda: all(b"cluster_state:ok" in cluster(node, "INFO") for node in nodes))
    return nodes[0].url.replace("redis:", "redis+cluster:"), nodes


def start_sentinel(start_redis, folder):
    """Returns a URL whose first sentinel is dead, the primary and the standby."""
    primary = start_redis("--repl-diskless-sync-delay", "0")
    standby = start_redis("--replicaof", "127.0.0.1", str(primary.port))
    until(lambda: admin(standby).info()["master_link_status"] == "up")
    (config := folder / "sentinel.conf").write_text(
        f"sentinel monitor main 127.0.0.1 {primary.port} 1\n"
        "sentinel down-after-milliseconds main 500\nsentinel failover-timeout main 2000\n"
    )
    sentinel = start_redis(str(config), "--sentinel")
    until(
        lambda: any(
            s["master-link-status"] == "ok" for s in admin(sentinel).sentinel_slaves("main")
        )
    )
    return (
        f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/main",
        primary,
        standby,
    )
