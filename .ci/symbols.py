"""Fails if the binary loads a function of NVIDIA's that the oldest CUDA which it accepts lacks.

cudarc looks each one up when it is first called, and its bindings say which versions' headers have it.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

# The features of the oldest versions in runtime/src/device/cuda/versions.rs.
OLDEST = {"driver": "cuda-12080", "nvrtc": "cuda-12000", "cublaslt": "cuda-12000", "cudnn": "cudnn-09010"}


def output(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def main() -> None:
    metadata = json.loads(
        output("cargo", "metadata", "--locked", "--filter-platform", "host-tuple", "--format-version", "1")
    )
    [cudarc] = [Path(own["manifest_path"]).parent for own in metadata["packages"] if own["name"] == "cudarc"]
    symbols = output("nm", "--demangle", metadata["target_directory"] + "/debug/shardwright")
    for library, feature in OLDEST.items():
        loaded = set(re.findall(rf"cudarc::{library}::sys::(\w+)::_S", symbols))
        bindings = (cudarc / "src" / library / "sys" / "mod.rs").read_text()
        declared = re.findall(r"^(#\[cfg.*\n)?pub unsafe fn (\w+)", bindings, re.MULTILINE)
        missing = loaded - {name for versions, name in declared if not versions or feature in versions}
        if missing or not loaded:
            sys.exit(f"{library}: of {len(loaded)} functions, {feature} lacks {sorted(missing)}")
        print(f"{library}: {feature} has all {len(loaded)} functions")


if __name__ == "__main__":
    main()
