"""Compiles the modules that have a `.pxd`, if it can. commlib/compiled.py picks them up."""

import json
import os
import runpy
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FOLDERS = {"commlib": "commlib", "commlib_backends": "backends"}
SOURCES = {
    ".".join([package, *path.with_suffix("").parts[1:]]): str(
        path.with_suffix(".pyx" if path.with_suffix(".pyx").exists() else ".py")
    )
    for package, folder in FOLDERS.items()
    for path in sorted(Path(folder).rglob("*.pxd"))
    if path.stem != "__init__"
}
DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,  # the annotations are mypy's; only the .pxd files give C types
    "nonecheck": True,
    "binding": False,
    "auto_pickle": False,
}
compiled = runpy.run_path("commlib/compiled.py")


class BuildEngine(build_ext):
    def run(self) -> None:
        folder = Path("." if self.inplace else self.build_lib, "commlib", "_built")
        folder.mkdir(parents=True, exist_ok=True)
        manifest = folder / compiled["MANIFEST"]
        manifest.unlink(missing_ok=True)
        checksum = compiled["checksum"](SOURCES, FOLDERS)
        self.force, self.parallel = True, os.cpu_count()  # timestamps prove nothing
        try:
            super().run()
        except Exception as error:
            print(f"commlib is not compiled, and will be slower: {error}", file=sys.stderr)
            self.extensions = []
        else:
            manifest.write_text(json.dumps({"modules": list(SOURCES), "checksum": checksum}))

    def build_extensions(self) -> None:
        import numpy
        from Cython.Build import cythonize

        with tempfile.TemporaryDirectory() as folder:  # so that a missing compiler shows at once
            Path(folder, "probe.c").write_text("#include <Python.h>\n")
            self.compiler.compile([f"{folder}/probe.c"], folder)
        translated = cythonize(
            [Extension(module, [source]) for module, source in SOURCES.items()],
            build_dir="build/cython",
            compiler_directives=DIRECTIVES,
            force=True,
            quiet=True,
            nthreads=os.cpu_count() if sys.platform == "linux" else 0,
        )
        files = {compiled["built_name"](each.name): each.sources for each in translated}
        for extension in self.extensions:
            extension.sources = files[extension.name.rpartition(".")[2]]
            extension.include_dirs = [numpy.get_include()]
        super().build_extensions()


if __name__ == "__main__":
    setup(
        cmdclass={"build_ext": BuildEngine},
        ext_modules=[
            Extension(
                f"commlib._built.{compiled['built_name'](module)}",
                [source],
                extra_compile_args=[
                    "-O2",
                    "-g0",
                    "-w",
                    "-fno-plt",
                    "-DCYTHON_CLINE_IN_TRACEBACK=0",
                ],
            )
            for module, source in SOURCES.items()
        ],
    )
