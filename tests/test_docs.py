import enum
import inspect
import pkgutil
import re
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

import sgdjax
from sgdjax.base.values import Value

ROOT = Path(__file__).parent.parent
TEXTS = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SCRIPTS = {name: "".join(re.findall(r"```python\n(.*?)```", text, re.S)) for name, text in TEXTS.items()}
DOCUMENTED_NAMES = re.findall(r"^::: (\S+)", TEXTS["api.md"], re.M)


def format_signature(public_object):
    """Names and defaults, without annotations."""
    if isinstance(public_object, type) and issubclass(public_object, enum.Enum | BaseException):
        return public_object.__name__
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(public_object).parameters.values()]
    return public_object.__name__ + re.sub(r"<([\w.]+): \d+>", r"\1", str(inspect.Signature(parameters)))


@pytest.mark.parametrize("page", [page for page, script in SCRIPTS.items() if script])
@pytest.mark.slow
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        exec(compile(SCRIPTS[page], page, "exec"), {"__name__": "__main__"})
    plt.close("all")


def test_readme_links_exist():
    """MkDocs checks the links of the manual."""
    paths = re.findall(r"\]\(([\w./-]+)\)", TEXTS["README.md"])
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_reference_lists_every_public_name():
    modules = sgdjax, sgdjax.extend, sgdjax.theory, sgdjax.plot, sgdjax.estimators
    public_names = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    assert {*DOCUMENTED_NAMES, "sgdjax.extend", "sgdjax.theory"} == public_names


def test_public_docstrings_describe_every_argument_and_the_result():
    for public_object in map(pkgutil.resolve_name, DOCUMENTED_NAMES):
        text = inspect.getdoc(public_object)
        if inspect.isfunction(public_object) or issubclass(public_object, Value):
            parameters = list(inspect.signature(public_object).parameters)
            assert re.findall(r"^    ([a-zL]\w*): ", text, re.M) == parameters, public_object
            assert ">>>" in text, public_object
        if inspect.isfunction(public_object):
            has_result = inspect.signature(public_object).return_annotation is not None
            assert ("Returns:" in text) == has_result, public_object


def test_public_signatures_are_as_released():
    """A line of signatures.txt may gain a defaulted argument. Any other change needs an upgrade step."""
    signatures = [format_signature(pkgutil.resolve_name(name)) for name in DOCUMENTED_NAMES if name != "sgdjax.State"]
    assert signatures == Path(__file__).with_name("signatures.txt").read_text().splitlines()
