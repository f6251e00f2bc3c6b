"""Token selection, run once per optimizer step so that it is independent of the split into micro-batches and ranks.

Each rule has its own module and is registered in `RULES`.
"""

from typing import TYPE_CHECKING

from .base import Rule
from .candidates import Candidates
from .clip_cov import ClipCov
from .kl_cov import KLCov
from .top_entropy import TopEntropy

if TYPE_CHECKING:
    from ...config import EntropyGRPOConfig

__all__ = ["RULES", "Candidates", "Rule", "TopEntropy", "get_active_rules"]

RULES: tuple[type[Rule], ...] = (TopEntropy, ClipCov, KLCov)


def get_active_rules(args: "EntropyGRPOConfig", training: bool) -> list[Rule]:
    """Instantiate the rules that `args` enables. Unless `training`, only those that apply in evaluation."""
    return [rule for cls in RULES if (rule := cls(args)).is_on() and (training or rule.in_evaluation)]
