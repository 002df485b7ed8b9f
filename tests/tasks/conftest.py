import pytest

from orchestrator.errors import ConfigError
from orchestrator.tasks.config import TasksConfig
from orchestrator.tasks.source import read_tasks


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Reads a list of rows, or text or bytes saved under `name`."""
    folder = tmp_path_factory.mktemp("tasks")

    def source(content, name="tasks.jsonl", *, needs_prompt=True, **keys):
        if isinstance(content, str | bytes):
            keys["path"] = folder / name
            keys["path"].write_bytes(content.encode() if isinstance(content, str) else content)
        else:
            keys["rows"] = content
        return read_tasks(TasksConfig(**keys), needs_prompt=needs_prompt)

    return source


@pytest.fixture(scope="module")
def read(source):
    return lambda *args, **keys: [found.task for found in source(*args, **keys)]


@pytest.fixture(scope="module")
def refusal(read):
    def refusal(*args, **keys):
        with pytest.raises(ConfigError) as caught:
            read(*args, **keys)
        return str(caught.value)

    return refusal
