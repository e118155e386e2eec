"""The process that reads a large study's curves for `reading.py`."""

from contextlib import suppress

from autotune.report.html.reading import read_all
from autotune.store.files import Damaged
from autotune.store.run_folder import RunFolder
from trainer.child import connect


def main() -> None:
    """At a damaged file it only ends, so that the page's own process meets and names that file."""
    connection = connect()
    paths, points = connection.recv()
    with suppress(Damaged):
        connection.send(read_all([RunFolder(path) for path in paths], points))


if __name__ == "__main__":
    main()
