import pytest

from tests.helpers.runs import train_monitored_run


@pytest.fixture(scope="session")
def monitored_run(tmp_path_factory):
    """Returns the directory of a run that records dynamics, and the records of its callback."""
    workdir = tmp_path_factory.mktemp("monitored_run")
    records = []
    train_monitored_run(workdir, records.append)
    return workdir, records
