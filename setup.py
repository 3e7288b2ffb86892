"""Builds the extension through ninja. The rest of the project's metadata is in pyproject.toml."""

import importlib.metadata
import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        scripts = Path(__file__).parent / "scripts"
        sys.path.insert(0, str(scripts))  # build.py imports its neighbours.
        script = runpy.run_path(str(scripts / "build.py"))
        script["build"](["extension"])
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(script["EXTENSION"]), str(target))
        self.copy_file(str(script["BUILT_AGAINST"]), str(target.parent))


setup(
    ext_modules=[Extension("torch_anf._C", sources=[])],
    cmdclass={"build_ext": NinjaBuild},
    # Any build of this release will do, so a suffix such as +cpu is left out.
    install_requires=[f"torch=={importlib.metadata.version('torch').partition('+')[0]}"],
)
