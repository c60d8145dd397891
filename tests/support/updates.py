"""What the tests of weight updates share."""

from tests.support.models import random_ids

PROMPT = random_ids(70)
PROBE = {"max_new_tokens": 10, "ignore_eos": True, "sampling_seed": 7}
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
DISTRIBUTED, TENSOR = "/update_weights_from_distributed", "/update_weights_from_tensor"


def assert_refused(response, cause, status=400):
    assert response.status_code == status, response.text
    assert response.json()["success"] is False and cause in response.json()["message"]
