"""PPO and GRPO on Hugging Face causal models.

Tensor names end in their shape: B responses, T response positions, P prompt positions,
N tokens with the padding removed, H hidden units, V vocabulary.
"""

import os

# OpenMP's idle threads spin for about 10 ms before they sleep. Beside other work they spend their
# turns on that, while the thread that they wait for has none. A step has thousands of such waits,
# so each is cut to some microseconds. OpenMP reads this as torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "300")
