"""Writes docs/api.md from the docstrings. Run it as `python -m scripts.write_api`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import divax
import divax.experiments
import divax.extend
import divax.testing
from divax._src.categorical.base import Categorical, Dense

PATH = Path(__file__).parents[1] / "docs/api.md"
_MODULES = divax, divax.experiments, divax.extend, divax.testing
# The members of forms that have an entry. The manual's tables give the shapes and the parameters.
_OF_FORMS = (
    *("log_prob", "sample", "sample_and_log_prob", "mode", "probs", "base", "mass"),
    *("from_logits", "from_samples", "load", "save"),
)
_INTRODUCTION = """# API reference

`python -m scripts.write_api` writes this page from the docstrings. The examples assume
`import jax`, `import jax.numpy as jnp` and `import divax as dx`, and print arrays to three
decimals.
"""


def _signature(name: str, member: Any) -> str:
    def shown(default: Any) -> str:
        return getattr(default, "__name__", None) or repr(default)

    parts = []
    for each in inspect.signature(member).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(x.startswith("*") for x in parts):
            parts.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else f"={shown(each.default)}"
        parts += [] if each.name == "self" else [stars + each.name + default]
    return textwrap.fill(f"{name}({', '.join(parts)})", 96, subsequent_indent="    ")


def _markdown(docstring: str) -> str:
    """Turns the sections of a Google-style docstring into lists and code blocks."""

    def section(match: re.Match[str]) -> str:
        title = match[1]
        body = textwrap.dedent(match[2]).strip()
        if title == "Examples":
            return f"```pycon\n{body}\n```\n\n"
        if title == "Returns":
            return f"**Returns:** {body}\n\n"
        items = re.sub(r"(?m)^(\S+): ", r"- `\1`: ", body).replace("\n    ", "\n  ")
        return f"**{title}:**\n\n{items}\n\n"

    pattern = r"(?m)^(Args|Attributes|Returns|Raises|Examples):\n((?:(?:    .*)?\n)+)"
    return re.sub(pattern, section, docstring + "\n").strip()


def _methods(cls: type) -> Iterator[tuple[str, Any]]:
    is_form = issubclass(cls, divax.Form)
    # What all categorical forms inherit is shown once.
    inherited = {**vars(Categorical), **vars(Dense)} if cls is divax.Logits else {}
    for name, member in {**inherited, **vars(cls)}.items():
        wanted = name in _OF_FORMS if is_form else not name.startswith("_")
        kinds = (classmethod, property)
        if wanted and (isinstance(member, kinds) or inspect.isfunction(member)) and member.__doc__:
            yield name, getattr(cls, name)


def _entry(name: str, member: Any, level: str = "###") -> Iterator[str]:
    yield f"{level} {name}"
    if isinstance(member, divax.extend.Constraint):
        yield f"The `Constraint` that a value is {member.requirement}"
        return
    if callable(member):
        yield f"```python\n{_signature(name, member)}\n```"
    yield _markdown(inspect.cleandoc(member.__doc__))
    for method, function in _methods(member) if inspect.isclass(member) else ():
        yield from _entry(f"{name}.{method}", function, "####")


def page() -> str:
    """The whole page."""
    parts = [_INTRODUCTION.strip()]
    for module in _MODULES:
        links = (f"[{name}](#{name.lower()})" for name in module.__all__)
        parts += [f"## {module.__name__}", " ·\n".join(links)]
        parts += [part for name in module.__all__ for part in _entry(name, getattr(module, name))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PATH.write_text(page(), encoding="utf-8")
