"""The SQLite database in a folder: made whole or not at all, and still right after a move."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from sqlalchemy import URL

from autotune.report.overview import Folder

_ARTIFACTS = "mlartifacts"


def database_path(folder: Folder) -> Path:
    return folder.path / "mlflow.db"


def database_uri(folder: Folder) -> str:
    return URL.create("sqlite", database=str(database_path(folder).resolve())).render_as_string()


def artifacts_uri(folder: Folder) -> str:
    return (folder.path.resolve() / _ARTIFACTS).as_uri()


def prepare_database(folder: Folder) -> None:
    database = database_path(folder)
    if database.exists() and database.stat().st_size:
        try:
            _point_at(database, artifacts_uri(folder))
            return
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
            database.replace(database.with_suffix(".damaged"))
    # MLflow builds its tables in dozens of migrations, and cannot open a database left halfway.
    with tempfile.TemporaryDirectory(prefix="autotune-mlflow-") as scratch:
        draft, partial = Path(scratch, "mlflow.db"), folder.path / ".mlflow.db"
        SqlAlchemyStore(f"sqlite:///{draft}", artifacts_uri(folder)).engine.dispose()
        partial.write_bytes(draft.read_bytes())
    # SQLite would play an earlier database's journal into this one.
    Path(f"{database}-journal").unlink(missing_ok=True)
    partial.replace(database)


def _point_at(database: Path, artifacts: str) -> None:
    """MLflow stores absolute artifact locations, and has no call that changes them."""
    with closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
            for (old,) in connection.execute(f"SELECT DISTINCT {column} FROM {table}").fetchall():
                _, ours, rest = old.rpartition(f"/{_ARTIFACTS}")
                if ours and old != artifacts + rest:
                    update = f"UPDATE {table} SET {column} = ? WHERE {column} = ?"
                    connection.execute(update, (artifacts + rest, old))
