"""Things that befall a worker in the middle of a batch."""


def take_and_die(rig, stream="events", group="trainers"):
    return rig.store.link.call(
        "XREADGROUP", "GROUP", group, "dead", "STREAMS", rig.store.key(stream), ">"
    )


def before_finishing(worker, action):
    """Once, let something happen between working out a batch and carrying it out."""

    def finish(work):
        del worker.finish
        action()
        return worker.finish(work)

    worker.finish = finish
