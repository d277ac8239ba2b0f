"""Things that befall a worker in the middle of a batch."""

from tallybayes.store.connection import Transport


def take_and_die(rig, stream="events", group="trainers"):
    return rig.store.link.call(
        "XREADGROUP", "GROUP", group, "dead", "STREAMS", rig.store.key(stream), ">"
    )


def before_finishing(worker, action):
    """Once, let something happen between working out a batch and carrying it out."""
    handler = worker.model

    def finish(work):
        del handler.finish
        action()
        return handler.finish(work)

    handler.finish = finish


def intercepted(exchange):
    """A transport that hands each round trip to `exchange(send, commands)`."""

    class Intercepted(Transport):
        def exchange(self, node, commands, overdue_s=None):
            real = super().exchange
            return exchange(lambda some: real(node, some, overdue_s), commands)

        def start(self, node, command):
            if "BLOCK" in command:
                return super().start(node, command)
            replies = self.exchange(node, [command])
            return lambda _seconds: replies

    return Intercepted


def failing_over_in_a_scan():
    """A transport whose first HSCAN skips fields, as one that goes on at another server does."""
    skipped = []

    def exchange(send, commands):
        replies = send(commands)
        if commands[0][0] == "HSCAN" and not skipped:
            cursor, flat = replies[0]
            skipped.append(flat[:2])
            replies[0] = [cursor, flat[2:]]
        return replies

    return intercepted(exchange)
