import os

import pytest

# Tests start other processes that use the same GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or writes the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EGGJIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("EGGJIT_DISABLE", raising=False)
        yield
