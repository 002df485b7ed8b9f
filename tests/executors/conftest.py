import pytest


@pytest.fixture(params=["local", "process"])
def executor(request):
    """`.ci/peers ray` runs the same tests with its own."""
    return {"type": "local"} if request.param == "local" else {"type": "process", "workers": 2}


@pytest.fixture
def workers():
    return {"type": "process", "workers": 2}
