"""JSON and msgpack. Bytes that are not UTF-8 survive decoding, so that only their row is lost."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, cast

import msgpack
from pydantic_core import from_json

from tallybayes import limits
from tallybayes.errors import InputError
from tallybayes.values import plain

_SMALL = 4096  # bytes; a false length in a payload this short cannot claim much memory
_unpack = partial(msgpack.unpackb, unicode_errors="surrogateescape", strict_map_key=False)


def pack(value: object) -> bytes:
    try:
        packed: bytes = msgpack.packb(value, default=_plain, unicode_errors="surrogatepass")
    except ValueError as error:
        raise InputError(f"the row cannot be sent: {error}", "malformed") from None
    return packed


def packer() -> Callable[[object], bytes]:
    """`pack` for many values that have been read from the wire, so none can fail."""
    packing = msgpack.Packer(default=_plain, unicode_errors="surrogatepass")
    return cast(Callable[[object], bytes], packing.pack)


def unpack(data: bytes) -> Any:
    """Decode what a stranger sent. A timestamp becomes a datetime in UTC."""
    try:
        hooks = {}
        if len(data) > _SMALL:
            walker = msgpack.Unpacker(max_buffer_size=len(data))
            walker.feed(data)
            walker.skip()  # proves every length true before anything is allocated
            hooks = _careful_hooks() if len(data) > limits.ENTRY_CONTAINERS else {}
        try:
            return _unpack(data, timestamp=3, **hooks)
        except OverflowError:  # a timestamp that no datetime can hold must fail only its row
            return _unpack(data, **_careful_hooks())
    except InputError:
        raise
    except msgpack.StackError:
        raise _too_deep() from None
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        cause = str(error) or type(error).__name__
        raise InputError(f"the payload is not valid msgpack: {cause}", "malformed") from None


def unpack_stored(data: bytes) -> Any:
    """Decode what `pack` wrote, with arrays as tuples."""
    return msgpack.unpackb(data, use_list=False)


def parse_json(data: bytes) -> Any:
    try:
        return from_json(data)
    except ValueError:
        pass  # perhaps only one row's text is at fault, which the slower parser lets through
    try:
        return json.loads(data.decode("utf-8-sig", "surrogateescape"))
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise InputError(f"the payload is not valid JSON: {error}", "malformed") from None


def _careful_hooks() -> dict[str, Any]:
    """These convert what timestamps they can, and count the containers.

    One byte of msgpack can ask for seventy of memory, by standing for an empty map.
    """
    made = count(1)

    def note(container: Any) -> object:
        if next(made) > limits.ENTRY_CONTAINERS:
            raise InputError(
                f"the payload is over the limit of {limits.ENTRY_CONTAINERS:,} arrays and objects",
                "limit",
            )
        for place, value in container.items() if type(container) is dict else enumerate(container):
            if type(value) is msgpack.Timestamp:
                with suppress(OverflowError):
                    container[place] = value.to_datetime()
        return container

    return {"object_hook": note, "list_hook": note}


def _too_deep() -> InputError:
    return InputError("the payload is nested too deeply: keep under 500 levels", "limit")


def _plain(value: object) -> object:
    if isinstance(value, int):  # it comes here if it is over 64 bits
        return str(value)
    if (simpler := plain(value)) is value:
        raise ValueError(f"a {type(value).__name__} is no value that a row can hold")
    return simpler
