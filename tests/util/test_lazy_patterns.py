import importlib
import pkgutil
import re

from orchestrator.grading import answers
from orchestrator.util import lazy


def test_a_lazy_pattern_works_as_the_compiled_one():
    pattern = lazy.pattern(r"(a)b+", re.IGNORECASE)
    assert (pattern.pattern, pattern.groups, pattern.sub(r"\1", "xABb")) == (r"(a)b+", 1, "xA")


def leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def test_every_lazy_pattern_of_ours_compiles():
    names = [module.name for module in pkgutil.iter_modules(answers.__path__, f"{answers.__name__}.")]
    modules = map(importlib.import_module, [*names, "orchestrator.policies.refusals"])
    values = leaves([list(vars(module).values()) for module in modules])
    patterns = [own for own in values if type(own) is type(lazy.pattern(""))]
    assert len(patterns) > 50 and all(own.groups >= 0 for own in patterns)
