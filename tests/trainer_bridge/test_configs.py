"""Every family's own config passes the comparison of the first push, and a changed one does not."""

import copy

import msgspec
import pytest
from transformers import AutoConfig

from rollout.checkpoint import Checkpoint
from tests.support.families import CONFIGS, WITH_TOWERS, tiny, tiny_with_tower
from tests.support.models import make_model
from trainer_bridge.weights.configs import check_config

OTHERS = ["llama", "mistral", "qwen2", "qwen3", "mixtral", "olmo2", "gemma2", "phi3"]


@pytest.mark.parametrize("family", [*CONFIGS, *WITH_TOWERS, *OTHERS])
def test_each_family(family, tmp_path):
    if family in OTHERS:
        model = make_model(family, pad_token_id=None)
    else:
        model = (tiny_with_tower if family in WITH_TOWERS else tiny)(family)
    model.save_pretrained(tmp_path)
    spec = Checkpoint(str(tmp_path)).spec({})
    server = {"model_type": spec.model_type, "context_length": spec.context_length}
    server |= {"computation": spec.computation(), "json_model_override_args": "{}"}
    server = msgspec.json.decode(msgspec.json.encode(server))
    loaded = AutoConfig.from_pretrained(tmp_path)
    for config in (model.config, loaded, loaded.get_text_config()):
        check_config(config, "the server", server)
        changed = copy.deepcopy(config)
        rotary = changed.get_text_config().rope_parameters
        rotary.get("full_attention", rotary)["rope_theta"] *= 2
        with pytest.raises(ValueError, match="rope_theta"):
            check_config(changed, "the server", server)
    with pytest.raises(ValueError, match="model_type is 'granite'"):
        check_config(AutoConfig.for_model("granite"), "the server", server)
