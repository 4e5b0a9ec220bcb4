"""Usage: python -m ptx_to_cpp KERNELS.ptx OUTPUT.cpp"""

import sys
from pathlib import Path

from ptx_to_cpp import TranslationError, translate

source, output = map(Path, sys.argv[1:])
try:
    output.write_text(translate(source.read_text()))
except TranslationError as error:
    sys.exit(f"cannot translate {source}: {error}")
