"""What a request may ask for at each position besides tokens: hidden states and routed experts."""

from rollout.engine.scheduling.plan import Result, Special
from rollout.protocol.messages import Request


class Taps:
    def __init__(self, request: Request) -> None:
        self._request = request
        self.hidden, self.routes = bytearray(), bytearray()
        # The first position that has yet to be read, for what is wanted.
        self.hidden_from = {None: None, "all": 0, "pooled": len(request.prompt) - 1}[request.hidden]
        self._routes_from = 0 if request.wants_routes else None

    @property
    def are_open(self) -> bool:
        return self.hidden_from is not None or self._routes_from is not None

    def special(self, start: int, end: int) -> Special:
        """For the chunk [start, end). Routes lie beside the KV, so cached ones are read too."""
        request = self._request
        special = Special(request.adapter.key if request.adapter else 0, request.pictures)
        if request.embeds and (count := min(end, len(request.prompt)) - start) > 0:
            width = len(request.embeds) // len(request.prompt)
            special.embeds = request.embeds[start * width : (start + count) * width]
            special.embedded = count
        if self.hidden_from is not None and self.hidden_from < end:
            special.hidden_from, self.hidden_from = self.hidden_from, end
            special.is_pooled = request.hidden == "pooled"
        if self._routes_from is not None and self._routes_from < end:
            special.routes_from, self._routes_from = self._routes_from, end
        return special

    def absorb(self, result: Result) -> None:
        self.hidden += result.hidden
        self.routes += result.routes
