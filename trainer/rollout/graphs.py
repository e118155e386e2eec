"""Replaying a decoding step as one CUDA graph, in place of launching each of its kernels."""

from collections.abc import Callable, Hashable

import torch

from trainer.data.hub import first_line


class Graphs:
    def __init__(self) -> None:
        self.failure: str | None = None
        """Why a capture failed. After one has, every step is launched kernel by kernel."""
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, key: Hashable, step: Callable[[], None]) -> None:
        """`step` must change tensors in place, never wait for the device, and be the same work
        on the same memory whenever `key` is."""
        if key in self._graphs:
            self._graphs[key].replay()
        elif self.failure:
            step()
        else:
            self._run_and_capture(key, step)

    def clear(self) -> None:
        """Call this before freeing any tensor that a step uses."""
        self._graphs.clear()

    def _run_and_capture(self, key: Hashable, step: Callable[[], None]) -> None:
        if not self._graphs:
            # No two graphs run at once, so they share their working memory.
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        # Libraries set up a stream's workspace on first use, which is not allowed in a capture.
        own = torch.cuda.current_stream()
        self._stream.wait_stream(own)
        with torch.cuda.stream(self._stream):
            step()
        own.wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        try:
            # NCCL's watchdog thread may touch the device meanwhile.
            with torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            ):
                step()
            self._graphs[key] = graph
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.failure = first_line(error.__context__ or error)
        finally:
            torch.cuda.set_stream(own)  # A capture that fails leaves its stream current.
