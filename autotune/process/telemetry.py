"""Switches that stop libraries from contacting outside addresses on their own."""

import logging
import os

_SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # transformers would otherwise ask a hub service to convert old checkpoints, in a thread.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_ERROR_REPORTING": "false",
}


def switch_off_telemetry() -> None:
    """Call this before importing the libraries. Child processes inherit the switches."""
    os.environ.update(_SWITCHES)
    # On import, bitsandbytes would fetch a kernel that we do not use, and warn if it cannot.
    os.environ.setdefault("LOCAL_KERNELS", "kernels-community/quantization-bitsandbytes=/dev/null")
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
