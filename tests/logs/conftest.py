import pytest

from autotune.outside.doctor.doctor import diagnose


@pytest.fixture
def read(tmp_path):
    """Diagnose text or bytes. The records are left in `read.records`."""

    def read(content, name="train.log", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        read.records = []
        return diagnose(path, on_record=read.records.append, **options)

    return read
