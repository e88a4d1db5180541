"""The one ordered list of the passes that run before partitioning."""

from opweld.passes.expand import expand
from opweld.passes.fold_constants import fold_constants
from opweld.passes.recognize import recognize

PASSES = (expand, fold_constants, recognize)
