"""SGLang's launch flags that we have no setting for, so that trainers' command lines still work."""

import argparse
import logging

from rollout.errors import InvalidInput

log = logging.getLogger(__name__)

# They tune SGLang's internals or its logging. A checkpoint's code is never run, whatever
# --trust-remote-code says.
_HARMLESS = """
    attention-backend cuda-graph-bs decode-log-interval
    disable-cuda-graph-padding disable-custom-all-reduce disable-outlines-disk-cache
    enable-draft-weights-cpu-backup
    enable-ep-moe enable-metrics enable-mixed-chunk enable-nan-detection enable-nccl-nvls
    enable-p2p-check enable-torch-compile enable-weights-cpu-backup file-storage-path
    load-balance-method log-level-http grammar-backend lora-backend
    enable-multimodal max-prefill-tokens model-loader-extra-config nccl-port
    num-continuous-decode-steps page-size sampling-backend schedule-conservativeness
    show-time-cost skip-server-warmup torch-compile-max-bs
    triton-attention-num-kv-splits triton-attention-reduce-in-fp32 trust-remote-code
"""
# They would change results or the layout: each is taken only with the value that changes nothing.
_ONLY: dict[str, str | None] = {
    "pp-size": "1",
    "ep-size": "1",
    "cpu-offload-gb": "0",
    "tokenizer-mode": "auto",
    "enable-dp-attention": None,  # it gives --tp-size and --dp-size another meaning
    "lora-paths": None,
    "quantization": None,
    "torchao-config": None,
}


def screen_sglang_flags(arguments: list[str]) -> list[str]:
    """Ignore or refuse SGLang's flags among `arguments`, and return those that are not its."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in (*_HARMLESS.split(), *_ONLY):
        parser.add_argument(f"--{name}", dest=name, nargs="*", default=argparse.SUPPRESS)
    found, others = parser.parse_known_args(arguments)
    for name, values in vars(found).items():
        if name in _ONLY and values != [_ONLY[name]]:
            allowed = f"; only {_ONLY[name]} is" if _ONLY[name] else ""
            raise InvalidInput(f"{' '.join([f'--{name}', *values])} is not supported{allowed}")
    if ignored := [f"--{name}" for name in vars(found) if name not in _ONLY]:
        log.warning("ignoring SGLang's flags that change nothing here: %s", " ".join(ignored))
    return others
