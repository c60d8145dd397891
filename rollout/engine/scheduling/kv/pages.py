"""Reference counts for the pages of the KV cache."""


class PagePool:
    def __init__(self, total: int) -> None:
        self.total = total
        self.holders = [0] * total
        self.free = list(reversed(range(total)))  # a stack: reused pages are already in memory

    def take(self) -> int:
        page = self.free.pop()
        self.holders[page] = 1
        return page

    def drop(self, page: int) -> bool:
        """Let go of a page, and say whether that was its last holder."""
        if not self.holders[page]:
            raise RuntimeError(f"page {page} was released twice")
        self.holders[page] -= 1
        return not self.holders[page]
