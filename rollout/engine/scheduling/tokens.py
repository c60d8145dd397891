"""A sequence's tokens, without a copy of the prompt that a group's samples share."""


class Tokens:
    __slots__ = ("count", "output", "prompt")

    def __init__(self, prompt: list[int]) -> None:
        self.prompt = prompt
        self.output: list[int] = []
        self.count = len(prompt)  # of both; a plain field, since each step reads it several times

    def append(self, token: int) -> None:
        self.output.append(token)
        self.count += 1

    def between(self, start: int, end: int) -> list[int]:
        """A new list of the tokens at those positions, as far as there are any."""
        boundary = len(self.prompt)
        if start >= boundary:
            return self.output[start - boundary : end - boundary]
        if end <= boundary:
            return self.prompt[start:end]
        return self.prompt[start:] + self.output[: end - boundary]
