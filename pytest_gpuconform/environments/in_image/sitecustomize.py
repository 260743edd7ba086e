"""Runs at the start of each Python in an image: puts what the suite brings last on the path, behind the image's own."""

import contextlib
import importlib
import os
import sys

_HERE = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _HERE] + [os.path.join(os.path.dirname(_HERE), "absent")]

# This file hides the image's own of the same name. The import system expects some module under it afterwards.
_this = sys.modules.pop(__name__)
with contextlib.suppress(ImportError):
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _this)
