"""Runs anyone's network on the kernels. Dynamo captures its graph, and the planner does the rest.

Dynamo takes over a second to import, so nothing here imports it before the first call.
"""

from .capture import accelerate
from .explanation import Explanation, explain

__all__ = ["Explanation", "accelerate", "explain"]
