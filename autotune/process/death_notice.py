"""Says on the terminal why a process died, when it could not say so itself.

Out of memory, a process is killed by the kernel, or aborted by a library whose last words go to
the log file. So this module is run as a program once the process has died.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer.child import upon_death

_ALLOCATION = re.compile(
    r"(?im)^.*(?:memory allocation|bad_alloc|MemoryError|out of memory|(?:not|n't|to) allocate).*$"
)
_KILL_COUNTERS = ("/sys/fs/cgroup/memory.events", "/proc/vmstat")
_TAIL_BYTES = 4000
ADVICE = "Ask for more memory, or lower data.batch_size, rollout.n or model.max_tokens."


@contextmanager
def death_notice(log: Path) -> Iterator[None]:
    """Enter it before standard error is sent to `log`."""
    start = log.stat().st_size if log.exists() else 0
    call_off = upon_death(sys.executable, "-Pm", __name__, log, start, _kills())
    try:
        yield
    except MemoryError:
        raise MemoryError(f"the run lacks memory. {ADVICE}") from None
    finally:
        call_off()


def _kills() -> int:
    """How many processes the kernel has killed for memory: in our container, or on the machine."""
    for counter in _KILL_COUNTERS:
        with suppress(OSError):
            if found := re.search(r"(?m)^oom_kill (\d+)", Path(counter).read_text()):
                return int(found[1])
    return 0


def _cause(log: Path, start: int, kills: int) -> str:
    tail = ""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - _TAIL_BYTES))
        tail = "\n".join(file.read().decode(errors="replace").splitlines()[-4:])
    if said := _ALLOCATION.search(tail):
        return f"the run died for lack of memory: {said[0].strip()!r}. {ADVICE}"
    if _kills() > kills:
        return f"the system killed the run for lack of memory. {ADVICE}"
    return f"the run was killed or crashed, perhaps for lack of memory; see {log}."


if __name__ == "__main__":
    cause = _cause(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
    print(f"\nerror: {cause} The same command resumes it.", file=sys.stderr)
