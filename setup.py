"""Builds the extension through CMake. The rest of the project's metadata is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        script = runpy.run_path(str(Path(__file__).parent / "scripts" / "build.py"))
        script["build"]("extension")
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(script["EXTENSION"]), str(target))
        self.copy_file(str(script["BUILT_AGAINST"]), str(target.parent))


setup(ext_modules=[Extension("torch_anf._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
