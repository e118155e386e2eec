"""Says on the terminal that a process died, when it could not say so itself.

Out of memory, a process is killed by the kernel, or aborted by a library whose last words go to
the log file.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.child import upon_death

_ADVICE = "Ask for more memory, or lower data.batch_size, rollout.n or model.max_tokens."


@contextmanager
def death_notice(log: Path) -> Iterator[None]:
    """Enter it before standard error is sent to `log`."""
    notice = (
        f"error: the run was killed or crashed; any last words are in {log}. The usual cause is "
        f"lack of memory. {_ADVICE} The same command resumes it."
    )
    call_off = upon_death("/bin/sh", "-c", r'printf "\n%s\n" "$0" >&2', notice)
    try:
        yield
    except MemoryError:
        raise MemoryError(f"the run lacks memory. {_ADVICE}") from None
    finally:
        call_off()
