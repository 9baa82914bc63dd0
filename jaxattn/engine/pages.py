"""A pool of the cache's pages: who holds each, and which prefix a full one is known by."""

import collections
import hashlib
from array import array
from collections.abc import Iterable, Sequence
from typing import Any


def prefix_key(before: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page by its tokens and all before them. A weaker hash would let one client read another's."""
    return hashlib.blake2b(before + array("i", tokens).tobytes(), digest_size=16).digest()


def pages_behind(position: Any, window: int, page_size: int) -> Any:
    """How many leading pages the token at `position` does not see. It is negative near the start."""
    return (position - window + 1) // page_size


def pages_seen(tokens: int, window: int, page_size: int) -> int:
    """The most pages that so many neighbouring tokens see."""
    return -(-(window + tokens - 2) // page_size) + 1


class PagePool:
    """The pages of all layers with one `window`, or with none.

    A page that nobody holds keeps its prefix until it is needed, the least recently used first.
    """

    def __init__(self, size: int, window: int | None = None) -> None:
        self.size, self.window = size, window
        self._holders = [0] * size
        self._free = collections.OrderedDict.fromkeys(range(size))
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        page, _ = self._free.popitem(last=False)
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def is_free(self, page: int) -> bool:
        return page in self._free

    def share(self, page: int) -> None:
        self._free.pop(page, None)
        self._holders[page] += 1

    def remember(self, page: int, key: bytes) -> None:
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key], self._key_of[page] = page, key

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if (page := self._page_of.pop(key, None)) is not None:
                del self._key_of[page]

    def release(self, pages: Sequence[int]) -> None:
        """A request's last pages go first: they are of no use without those before them."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                if page not in self._key_of:
                    self._free.move_to_end(page, last=False)
