"""Compiles the kernel: with the system's C compiler, or else with Zig's, from PyPI."""

import os
import shlex
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError

KERNEL = Path("commlib/_kernel")
FLAGS = ["-O2", "-g0", "-w", "-fno-plt", "-fwrapv", "-fno-strict-aliasing", "-DNDEBUG"]
FLAGS += shlex.split(os.environ.get("CFLAGS", ""))  # the last of two flags wins

NO_COMPILER = (
    "commlib cannot be built without a C compiler. Install one, as with `apt install gcc` or "
    "`pip install ziglang`, and try again."
)
NO_HEADERS = (
    "commlib cannot be built without Python's C headers. Install them, as with "
    "`apt install python3-dev` or `dnf install python3-devel`, and try again."
)
BROKEN_COMPILER = (
    "commlib cannot be built, as the C compiler `{}` failed with the errors above. Install a "
    "working one, as with `apt install build-essential`, `dnf install gcc` or "
    "`xcode-select --install`, or name one in the variable CC. CC=none takes Zig's from PyPI."
)


def has_compiler() -> bool:
    command = shlex.split(os.environ.get("CC", sysconfig.get_config_var("CC") or ""))
    return bool(command) and shutil.which(command[0]) is not None


class BuildKernel(build_ext):
    def build_extensions(self) -> None:
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        if not has_compiler():
            self.use_zig()
        try:
            self.try_compiler()
            self.translate()
            self.force = True  # a file's time does not show whether it has changed
            super().build_extensions()
        except (CCompilerError, ExecError):
            if not Path(sysconfig.get_path("include"), "Python.h").exists():
                raise SystemExit(NO_HEADERS) from None
            raise SystemExit(BROKEN_COMPILER.format(self.compiler.compiler_so[0])) from None

    def use_zig(self) -> None:
        package = find_spec("ziglang")
        if package is None:
            raise SystemExit(NO_COMPILER)
        # Left to itself, Zig compiles for this very processor, and keeps its cache in the home.
        zig = [str(Path(package.origin).with_name("zig")), "cc", "-mcpu=baseline"]
        os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", os.path.abspath(f"{self.build_temp}/zig"))
        link = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        self.compiler.set_executables(
            compiler_so=[*zig, "-fPIC", "-fno-sanitize=undefined"],
            linker_so=[*zig, "-shared", "-O2", *link],
        )

    def try_compiler(self) -> None:
        """Compiles one line, so that a machine which cannot build says so at once."""
        probe = Path(self.build_temp, "probe.c")
        probe.write_text("#include <Python.h>\n")
        self.compiler.compile([str(probe)], self.build_temp)

    def translate(self) -> None:
        """Turns the kernel's Cython into C, and makes that the extension's source."""
        import numpy
        from Cython.Build import cythonize

        (kernel,) = self.extensions
        source = Extension(kernel.name, [str(KERNEL / "native.pyx")])
        (translated,) = cythonize([source], build_dir=self.build_temp, force=True, quiet=True)
        kernel.sources, kernel.include_dirs = translated.sources, [str(KERNEL), numpy.get_include()]


setup(
    cmdclass={"build_ext": BuildKernel},
    ext_modules=[Extension("commlib._kernel.native", [], extra_compile_args=FLAGS)],
    setup_requires=[] if has_compiler() else ["ziglang"],
)
