"""A cache of the latest values, which the threads that read batches can share."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress


class Recent[Key: Hashable, Value]:
    """Of values of about one size. It holds no lock, so it can be pickled; two threads may load one value twice."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._kept: OrderedDict[Key, Value] = OrderedDict()

    def get(self, key: Key, load: Callable[[Key], Value], size: Callable[[Value], int]) -> Value:
        if (value := self._kept.pop(key, None)) is None:
            value = load(key)
        self._kept[key] = value
        if len(self._kept) * size(value) > self._room:
            with suppress(KeyError):
                self._kept.popitem(last=False)
        return value
