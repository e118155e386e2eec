"""What a user's Python file imports from around it, read from its source."""

import ast
from collections.abc import Iterator
from pathlib import Path


def import_root(path: Path) -> Path:
    """The folder above the file's package if it has relative imports, and otherwise its own."""
    depth = max((level for level, _ in _imports(path)), default=0)
    root = path.parents[min(depth, len(path.parents) - 1)]
    while depth and (root / "__init__.py").exists():
        root = root.parent
    return root


def with_imports(path: Path) -> dict[Path, bytes]:
    """The source of the file, and of the user's files that it needs."""
    root, sources, waiting = import_root(path), dict[Path, bytes](), [path]
    while waiting:
        file = waiting.pop()
        if file.is_file() and file not in sources and file.is_relative_to(root):
            sources[file] = file.read_bytes()
            waiting += [one / "__init__.py" for one in file.parents if root in one.parents]
            for level, module in _imports(file):
                for folder in file.parents[level - 1 : level] if level else (root, path.parent):
                    waiting += [folder / f"{module}.py", *(folder / module).rglob("*.py")]
    return sources


def _imports(path: Path) -> Iterator[tuple[int, str]]:
    """Each import's leading dots and first name."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return  # Loading the file reports it.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None)
            for name in [module] if module else [alias.name for alias in node.names]:
                yield getattr(node, "level", 0), name.partition(".")[0]
