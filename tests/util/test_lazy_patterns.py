import gc
import importlib
import pkgutil
import re

from orchestrator.grading import answers
from orchestrator.util import lazy


def test_a_lazy_pattern_works_as_the_compiled_one():
    pattern = lazy.pattern(r"(a)b+", re.IGNORECASE)
    assert (pattern.pattern, pattern.groups, pattern.sub(r"\1", "xABb")) == (r"(a)b+", 1, "xA")


def test_every_lazy_pattern_of_ours_compiles():
    importlib.import_module("orchestrator.policies.refusals")
    for module in pkgutil.iter_modules(answers.__path__, f"{answers.__name__}."):
        importlib.import_module(module.name)
    kind = type(lazy.pattern(""))
    patterns = [own for own in gc.get_objects() if type(own) is kind]
    assert len(patterns) > 50 and all(own.groups >= 0 for own in patterns)
