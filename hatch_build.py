"""Compiles the data plane for a wheel or an editable install. Without a compiler, it leaves it out.

`python hatch_build.py` does the same in a checkout, and fails if it cannot.
"""

import os
import runpy
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from Cython.Build import cythonize
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension
from setuptools.errors import CCompilerError, ExecError, PlatformError

compiled = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "envshard/compiled.py")))

# The annotations are for mypy. Only the .pxd files give types to Cython.
_DIRECTIVES = {"language_level": 3, "annotation_typing": False, "binding": False}
_DIRECTIVES["show_performance_hints"] = False
_FLAGS = [] if os.name == "nt" else ["-O2", "-g0", "-w", "-fno-plt"]


def build() -> Path:
    """Returns the folder of the binaries, which is reused if the sources have not changed."""
    target: Path = compiled.folder()
    if target.is_dir():
        return target
    with tempfile.TemporaryDirectory() as scratch, chdir(compiled.ROOT):
        built = _compile(scratch)
        for stale in target.parent.glob(f"*{compiled.SUFFIX}.d"):
            shutil.rmtree(stale)
        # It gets its name last, so that an interrupted build leaves nothing that would be loaded.
        unfinished = target.with_suffix(".tmp")
        unfinished.mkdir(parents=True, exist_ok=True)
        for module, path in built.items():
            shutil.copy(path, unfinished / f"{module}{compiled.SUFFIX}")
        unfinished.rename(target)
    return target


def _compile(scratch: str) -> dict[str, str]:
    extensions = [
        Extension(
            module,
            [os.path.relpath(compiled.sources(module)[0])],
            include_dirs=[np.get_include()],
            define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
            extra_compile_args=_FLAGS,
        )
        for module in compiled.MODULES
    ]
    translated = cythonize(
        extensions, build_dir=scratch, compiler_directives=_DIRECTIVES, quiet=True
    )
    command: Any = Distribution({"ext_modules": translated}).get_command_obj("build_ext")
    command.build_lib, command.build_temp, command.parallel = scratch, scratch, True
    command.ensure_finalized()
    command.run()
    return {module: command.get_ext_fullpath(module) for module in compiled.MODULES}


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if compiled.is_unwanted():
            return
        try:
            binaries = build()
        except (CCompilerError, ExecError, PlatformError) as error:
            print(f"EnvShard will run uncompiled, which is slower: {error}", file=sys.stderr)
            return
        if version != "editable":
            build_data["force_include"][str(binaries)] = f"envshard/_binaries/{binaries.name}"
            build_data |= {"pure_python": False, "infer_tag": True}


if __name__ == "__main__":
    build()
