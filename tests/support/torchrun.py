"""torchrun, with ranks forked after the imports that would take each of them ten seconds."""

import atexit
import gc
import importlib

from rollout.runtime.system import collect_rarely, freeze_startup_objects

if __name__ == "__main__":
    collect_rarely()
    for name in ("trainer_bridge.train.models", "transformers.models.llama.modeling_llama"):
        importlib.import_module(name)
    freeze_startup_objects()
    atexit.register(gc.unfreeze)  # or Triton's bindings report leaks
    importlib.import_module("torch.distributed.run").main()
