import pytest

from autotune.search.jobs import Execution


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Sweeps run their jobs in this process: Ray only carries them elsewhere."""

    def run(dispatcher, must_stop, _):
        while job := dispatcher.next_job():
            execution, order = Execution(job), None
            while not dispatcher.idle:
                if must_stop():
                    dispatcher.stop()
                order = dispatcher.report(job, execution.advance(order))
        dispatcher.close()

    monkeypatch.setattr("autotune.search.sweep._run", run)
    monkeypatch.chdir(tmp_path)
