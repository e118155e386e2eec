"""Replaying a decoding step as one CUDA graph. This has never been run on a GPU."""

from collections.abc import Callable

import torch

Step = Callable[[], None]


def capture(step: Step) -> Step:
    """Run `step` once for real, and return what repeats it without launching each kernel.

    `step` must change tensors in place, keep its shapes and never wait for the device.
    """
    # Libraries set up their workspaces on first use, which is not allowed during a capture.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread may touch the device meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step()
    return graph.replay
