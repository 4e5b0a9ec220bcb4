import subprocess
import sys

import tidemill


def test_importing_brings_in_neither_torch_nor_transformers():
    code = "import sys, tidemill; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_corruption_is_one_of_our_errors():
    assert issubclass(tidemill.CorruptionError, tidemill.Error)
