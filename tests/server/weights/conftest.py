import pytest

from tests.support.group import Trainer
from tests.support.server import pairs
from tests.support.updates import PROBE, PROMPT


@pytest.fixture
def trainer(server):
    return Trainer(server.post)


@pytest.fixture
def serving(server, server_b):
    """Says which checkpoint the server computes with, bit for bit: "A", "B" or neither."""

    def fingerprint(of):
        return of.checksum(), pairs(of.generate(PROMPT, **PROBE))

    known = {"A": fingerprint(server), "B": fingerprint(server_b)}
    return lambda: next((k for k, v in known.items() if v == fingerprint(server)), "a mixture")


@pytest.fixture
def push_b(server, trainer, b):
    """Send all of B from a source, by our route or by SGLang's."""

    def push(source, sglang=False, **options):
        route = f"/update_weights_from_{source}" if sglang else "/update_weights"
        if source == "disk":
            return server.post(route, model_path=b.path, **options)
        return (server.upload if source == "tensor" else trainer.send)(b.weights, route, **options)

    return push
