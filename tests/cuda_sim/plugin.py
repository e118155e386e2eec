"""A simulated CUDA device for a CPU build of PyTorch: `pytest -p tests.cuda_sim.plugin`.

docs/gpu.md says what it can and cannot show. It leans on PyTorch's private parts.
"""

import ctypes
import gc
import subprocess
import sys
import zlib
from contextlib import nullcontext
from functools import partial
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

from autotune.process.telemetry import switch_off_telemetry

_FACTORIES = (
    "arange.default",
    "arange.start",
    "arange.start_step",
    "empty.memory_format",
    "empty_strided.default",
    "eye.default",
    "full.default",
    "linspace.default",
    "ones.default",
    "rand.default",
    "randn.default",
    "scalar_tensor.default",
    "zeros.default",
)
_registrations = []


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests():
    """Before anything imports PyTorch, which looks for CUDA only once."""
    install()


@pytest.fixture(autouse=True)
def card():
    """Every test starts with a card of 80 GiB, and its counts at zero."""
    from tests.cuda_sim.card import card

    card.reset()
    return card


@pytest.fixture
def no_garbage_collection():
    """Memory that only Python's collector would free then shows as growth."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def install():
    switch_off_telemetry()
    ctypes.CDLL(_compiled_hooks())
    # These look for CUDA's libraries as they are imported, if they see a device.
    import bitsandbytes  # noqa: F401
    import peft  # noqa: F401
    import torch
    import transformers.generation.utils  # noqa: F401

    _register_kernels()
    for name, answer in _cuda_module().items():
        setattr(torch.cuda, name, answer)
    # `torch.tensor(..., device="cuda")` is then an ordinary copy from the host.
    torch._C._set_only_lift_cpu_tensors(True)
    # `Module.to` changes a parameter's class.
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)


def _compiled_hooks():
    source, version = Path(__file__).with_name("hooks.cpp"), metadata.version("torch")
    torch = Path(metadata.distribution("torch").locate_file("torch"))
    if any(torch.glob("lib/libtorch_cuda*")):
        pytest.exit("The simulated device needs a CPU build of PyTorch. Try `make test-gpu`.", 1)
    stamp = zlib.crc32(source.read_bytes() + f"{torch} {version}".encode())
    library = Path(__file__).parents[2] / "build" / f"cuda-sim-{stamp:x}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        link = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
        compiler = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{torch}/include"]
        subprocess.run([*compiler, source, *link, "-o", library], check=True, stdout=sys.stderr)
    return library


def _register_kernels():
    """An operation on a device tensor reaches the tensor's class. These start from none."""
    import torch

    from tests.cuda_sim.tensor import aten, run

    def create(operation, *args, **kwargs):
        return run(operation, args, kwargs)

    def attend(q, k, v, mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
        """Fused, as on a GPU. PyTorch's fallback would hold every score in memory."""
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -torch.inf).to(q.dtype)
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(q, k, v, dropout_p, is_causal, attn_mask=mask, scale=scale)[0]

    library = torch.library.Library("aten", "IMPL")
    for name in _FACTORIES:
        packet, overload = name.split(".")
        operation = getattr(getattr(aten, packet), overload)
        library.impl(operation, partial(create, operation), "CUDA")
    library.impl("scaled_dot_product_attention", attend, "AutogradCUDA")
    _registrations.append(library)


def _cuda_module():
    import torch

    from tests.cuda_sim.card import card
    from tests.cuda_sim.graph import Graph, capturing

    def nothing(*_, **__):
        return None

    properties = SimpleNamespace(
        major=9, minor=0, memory_clock_rate=2_619_000, memory_bus_width=5120
    )
    stream = SimpleNamespace(wait_stream=nothing)
    return {
        "_lazy_init": nothing,
        "_exchange_device": lambda _: 0,
        "_maybe_exchange_device": lambda _: 0,
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda *_: "simulated",
        "get_device_capability": lambda *_: (9, 0),
        "get_device_properties": lambda *_: properties,
        "is_bf16_supported": lambda *_, **__: True,
        "get_rng_state": lambda *_: torch.zeros(1),
        "set_rng_state": nothing,
        "synchronize": lambda *_: card.wait("synchronize"),
        "Stream": lambda: stream,
        "current_stream": lambda *_: stream,
        "stream": nullcontext,
        "set_stream": nothing,
        "CUDAGraph": Graph,
        "graph": capturing,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: card.capturing is not None,
        "empty_cache": nothing,
        "mem_get_info": lambda *_: (card.capacity - card.allocated, card.capacity),
        "memory_allocated": lambda *_: card.allocated,
        "memory_reserved": lambda *_: card.allocated,
        "max_memory_allocated": lambda *_: card.peak,
        "reset_peak_memory_stats": lambda *_: setattr(card, "peak", card.allocated),
        "get_per_process_memory_fraction": lambda *_: card.fraction,
        "set_per_process_memory_fraction": lambda share, *_: setattr(card, "fraction", share),
    }
