"""`engine=fast`: SB3's updates as compiled kernels, on SB3's own weights and optimiser state."""

from rlframe.algos.fast.coverage import why_not_fast
from rlframe.algos.fast.engine import Engine, accelerate

__all__ = ["Engine", "accelerate", "why_not_fast"]
