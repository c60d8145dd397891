"""Logit processors for the tests' server."""


def recite(logits, tokens, params):
    """Make the model say `params["script"]`, which is token ids."""
    said = next(
        n
        for n in reversed(range(len(params["script"])))
        if tokens[len(tokens) - n :] == params["script"][:n]
    )
    logits[params["script"][said]] += 1000


def broken(logits, tokens, params):
    raise ValueError("no")
