"""The pool of the cache's pages: who holds each, and which prefix a full one is known by."""

import collections
import hashlib
from array import array
from collections.abc import Iterable, Sequence


def prefix_key(before: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page by its tokens and all before them. A weaker hash would let one client read another's."""
    return hashlib.blake2b(before + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """A page that nobody holds keeps its prefix until it is needed, the least recently used first."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._free = collections.OrderedDict.fromkeys(range(size))
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        page, _ = self._free.popitem(last=False)
        self.forget([page])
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

    def forget(self, pages: Iterable[int]) -> None:
        for page in pages:
            if (key := self._key_of.pop(page, None)) is not None:
                del self._page_of[key]

    def release(self, pages: Sequence[int]) -> None:
        """A request's last pages go first: they are of no use without those before them."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                if page not in self._key_of:
                    self._free.move_to_end(page, last=False)
