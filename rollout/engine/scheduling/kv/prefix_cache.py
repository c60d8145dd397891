"""A radix tree over pages of tokens, through which sequences share and reuse their KV.

A page is free, in use (held by sequences, in the tree or not) or cached (in the tree, unheld).
Whoever holds a page of the tree holds all pages above it and lets go from the bottom, so the
page that has been unheld for longest is always a leaf.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from rollout.engine.scheduling.kv.pages import PagePool
from rollout.engine.scheduling.kv.side_cache import SideRows
from rollout.engine.scheduling.tokens import Tokens
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.messages import PageCounts

Key = tuple[object, ...]


@dataclass(slots=True, eq=False)
class _Node:
    page: int
    tokens: Key
    parent: "_Node | None"
    children: dict[Key, "_Node"] = field(default_factory=dict)


def _page_tokens(tokens: Tokens, index: int, salt: Key) -> Key:
    """The salt is whatever else the KV depends on. It is part of the first page's key."""
    own = tuple(tokens.between(index * PAGE_SIZE, (index + 1) * PAGE_SIZE))
    return own if index else salt + own


class PrefixCache:
    def __init__(self, pages: int, side_rows: SideRows | None = None) -> None:
        self.pool = PagePool(pages)
        self._side_rows = side_rows or SideRows(0)
        self._root = _Node(-1, (), None)
        self._nodes: dict[int, _Node] = {}
        self._unheld: OrderedDict[int, None] = OrderedDict()  # oldest first

    def counts(self) -> PageCounts:
        total = self.pool.total
        free = len(self.pool.free)
        cached = len(self._unheld)
        return PageCounts(total, free, cached, in_use=total - free - cached)

    @property
    def available(self) -> int:
        """How many pages could be allocated."""
        return len(self.pool.free) + len(self._unheld)

    def count_in_use(self, pages: list[int]) -> int:
        return sum(page not in self._unheld for page in pages)

    def match(self, tokens: Tokens, salt: Key) -> list[int]:
        """The pages of the longest known prefix."""
        node = self._root
        pages = list[int]()
        while child := node.children.get(_page_tokens(tokens, len(pages), salt)):
            node = child
            pages.append(node.page)
        return pages

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self._unheld.pop(page, None)
            self.pool.holders[page] += 1

    def allocate(self) -> int:
        if not self.pool.free:
            leaf = self._nodes.pop(self._unheld.popitem(last=False)[0])
            assert leaf.parent is not None and not leaf.children
            del leaf.parent.children[leaf.tokens]
            self._side_rows.forget(leaf.page)
            self.pool.free.append(leaf.page)
        return self.pool.take()

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):
            if not self.pool.drop(page):
                continue
            if page in self._nodes:
                self._unheld[page] = None
            else:
                self.pool.free.append(page)

    def publish(self, tokens: Tokens, salt: Key, pages: list[int], index: int) -> bool:
        """Put `pages[index]` in the tree, below `pages[index - 1]`.

        If the tree has these tokens already, its page replaces the one in `pages`: returns False.
        """
        parent = self._nodes[pages[index - 1]] if index else self._root
        key = _page_tokens(tokens, index, salt)
        page = pages[index]
        if twin := parent.children.get(key):
            self.hold([twin.page])
            self.release([page])
            pages[index] = twin.page
            return False
        parent.children[key] = self._nodes[page] = _Node(page, key, parent)
        return True

    def clear(self) -> None:
        """Forget every prefix. Pages in use stay with their holders and are freed after them."""
        self._side_rows.clear()
        self.pool.free.extend(self._unheld)
        self._unheld.clear()
        for node in (self._root, *self._nodes.values()):
            node.children.clear()  # so that they are freed at once, not by the cycle collector
        self._nodes.clear()
