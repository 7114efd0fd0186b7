"""Imports the `speechtokenizer` package's model as a submodule of this module, bypassing the package's `__init__`.

That `__init__` imports the package's trainer, which needs torchaudio and two dependencies that it does not declare.
"""

from importlib import import_module
from importlib.util import find_spec

from latentmark.utils.torch_context import disable_torchscript

_package_spec = find_spec("speechtokenizer")
if _package_spec is None:
    raise ModuleNotFoundError("No module named 'speechtokenizer'")
__path__ = list(_package_spec.submodule_search_locations or ())

with disable_torchscript():
    SpeechTokenizer = import_module(".model", __name__).SpeechTokenizer
