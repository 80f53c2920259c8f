"""Whether frames fit a map. With the right one, nearly all the charge lies in MP3.

`score` measures that share, and `mistakes` looks for a change of rows or ticks that raises it.
On them stand `verdict`, which is `check`, and `refusal`, a quick test before other work.
"""

from wirelap.imaging.fit.refusal import FitTest, require_fit, require_sparse
from wirelap.imaging.fit.score import find_hits
from wirelap.imaging.fit.verdict import Verdict, check

__all__ = ["FitTest", "Verdict", "check", "find_hits", "require_fit", "require_sparse"]
