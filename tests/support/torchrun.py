"""torchrun, with ranks forked after the imports that would take each of them ten seconds."""

import atexit
import gc
import importlib

from rollout.runtime.system import calm_the_collector, collect_rarely

if __name__ == "__main__":
    collect_rarely()
    for name in ("grpo_setup", "transformers.models.llama.modeling_llama"):
        importlib.import_module(name)
    calm_the_collector()
    atexit.register(gc.unfreeze)  # or Triton's bindings report leaks
    importlib.import_module("torch.distributed.run").main()
