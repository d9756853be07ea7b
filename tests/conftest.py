import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def data():
    folder = (ROOT / os.environ.get("EMRESTORE_TEST_DATA", "../shared/data")).resolve()
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent; set EMRESTORE_TEST_DATA")
    return folder
