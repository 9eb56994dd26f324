"""`python launch_sotlab.py MODULE ARGUMENT...` calls `MODULE.main`, under Python 3.8 or later.

sotlab is loaded by path, so the interpreter cannot import the libraries that are installed beside it.
"""

import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

if "sotlab" not in sys.modules:
    spec = spec_from_file_location("sotlab", Path(__file__).parents[2] / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["sotlab"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["sotlab"])

if __name__ == "__main__":
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit(f"{sys.executable} is Python {sys.version.split()[0]}; set python= to 3.8 or later")
    module, *arguments = sys.argv[1:]
    del sys.argv[1:]  # some trackers parse the command line on import
    import_module(module).main(*arguments)
