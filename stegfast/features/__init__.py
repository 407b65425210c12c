"""Rich models: the SRM and DCTR features, and the ensemble classifier that is trained on them."""

from typing import TYPE_CHECKING, Any

from .extractor import NAMES, submodels
from .jpeg_domain import dctr
from .spatial import maxsrm, srm, srmq1

if TYPE_CHECKING:
    from .ensemble import FLDEnsemble

__all__ = ["NAMES", "FLDEnsemble", "dctr", "maxsrm", "srm", "srmq1", "submodels"]


def __getattr__(name: str) -> Any:
    """scikit-learn takes a second to import, so the ensemble waits until it is asked for."""
    if name == "FLDEnsemble":
        from .ensemble import FLDEnsemble

        return FLDEnsemble
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
