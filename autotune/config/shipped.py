"""The search spaces that ship with autotune. `--help` lists them, so this imports nothing slow."""

from pathlib import Path


def shipped_spaces() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel holds them inside the package, and a checkout beside it.
    folders = (package / "search_spaces", package.parent / "search_spaces")
    folder = next(folder for folder in folders if folder.is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
