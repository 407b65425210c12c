"""The detectors: built-in networks by name, users' own modules, and their weights on disk."""

from .catalogue import NAMES, create
from .detector import Detector, Reading
from .network import Network
from .storage import resolve

__all__ = ["NAMES", "Detector", "Network", "Reading", "create", "resolve"]
