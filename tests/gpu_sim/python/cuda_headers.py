"""Prints the folders of CUDA's headers, one a line, from the packages that PyTorch installs."""

import importlib.util
import sys
from pathlib import Path

# The runtime's package has the headers proper, but only Triton has the crt/ folder that they include.
for package, folder in (("nvidia", "cu13/include"), ("triton", "backends/nvidia/include")):
    spec = importlib.util.find_spec(package)
    roots = (spec.submodule_search_locations if spec else None) or []
    found = [path for root in roots if (path := Path(root, folder)).is_dir()]
    if not found:
        sys.exit(f"cannot find {package}/{folder}: the simulated GPU needs PyTorch's build for CUDA 13")
    print(found[0])
