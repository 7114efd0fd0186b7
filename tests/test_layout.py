"""The import rules of docs/development.md."""

import ast

import pytest
from support.environment import REPOSITORY_ROOT

PACKAGE_DIRECTORY = REPOSITORY_ROOT / "latentmark"
# A package or module may import only those after it.
LAYERS = """
    __main__ __init__ cli app evaluation training attacks watermarker streaming backends fitting embedding detection
    models losses codecs validation mark media audio formatting checkpoint results samples keys utils errors
""".split()


def iterate_imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module == "latentmark":
            yield from (alias.name if alias.name in LAYERS else "__init__" for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("latentmark."):
            yield node.module.split(".")[1]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_to_lower_layers(layer):
    paths = [*PACKAGE_DIRECTORY.glob(f"{layer}.py"), *PACKAGE_DIRECTORY.glob(f"{layer}/**/*.py")]
    assert paths
    allowed = LAYERS[LAYERS.index(layer) :]
    assert [(path.name, name) for path in paths for name in iterate_imported_layers(path) if name not in allowed] == []


def test_every_module_has_a_layer():
    names = {
        path.relative_to(PACKAGE_DIRECTORY).parts[0].removesuffix(".py") for path in PACKAGE_DIRECTORY.rglob("*.py")
    }
    assert names == set(LAYERS)
