"""Generate the last section of docs/api.md: the signature and docstring of every public name.

Run `python -m tools.api_reference` after changing one. A test compares the page with the output.
"""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAliasType

import lshdb

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
HEADING = "## Signatures\n"
_LINE_WIDTH = 100
_INTRODUCTION = "`python -m tools.api_reference` generates this section from the source."
_SHOWN_DECORATORS = ("property", "classmethod", "abstractmethod", "overload")
_SHOWN_SPECIAL_METHODS = ("__contains__", "__getitem__", "__iter__", "__len__")
#: Classes whose other members are internal, with the members that users call or override.
_PUBLIC_MEMBERS = {"Family": ("name", "kinds", "draw", "keys", "collision_probability")}

type Function = ast.FunctionDef | ast.AsyncFunctionDef


def _format_docstring(node: Function | ast.ClassDef) -> list[str]:
    if (docstring := ast.get_docstring(node)) is None:
        return []
    text = f'"""{docstring}\n"""' if "\n" in docstring else f'"""{docstring}"""'
    return textwrap.indent(text, "    ").splitlines()


def _format_parameters(arguments: ast.arguments) -> Iterator[str]:
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults

    def format_parameter(parameter: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(parameter) + (f" = {ast.unparse(default)}" if default else "")

    yield from map(format_parameter, positional, defaults, strict=False)
    if arguments.vararg or arguments.kwonlyargs:
        yield "*" + (ast.unparse(arguments.vararg) if arguments.vararg else "")
    yield from map(format_parameter, arguments.kwonlyargs, arguments.kw_defaults, strict=False)
    if arguments.kwarg:
        yield f"**{ast.unparse(arguments.kwarg)}"


def _format_function(node: Function) -> list[str]:
    decorators = [
        name for name in map(ast.unparse, node.decorator_list) if name in _SHOWN_DECORATORS
    ]
    if "overload" in decorators:
        return []
    docstring = _format_docstring(node)
    parameters = list(_format_parameters(node.args))
    result = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    start, end = f"def {node.name}(", f"){result}:{'' if docstring else ' ...'}"
    lines = [start + ", ".join(parameters) + end]
    if len(lines[0]) > _LINE_WIDTH - 4:
        # Spaces inside a parameter are protected, so that lines break only between parameters.
        protected = ", ".join(parameter.replace(" ", "\0") for parameter in parameters)
        wrapped = textwrap.wrap(protected, _LINE_WIDTH - 8, break_long_words=False)
        lines = [start, *("    " + line.replace("\0", " ") for line in wrapped), end]
    return [*(f"@{name}" for name in decorators), *lines, *docstring]


def _format_class(node: ast.ClassDef) -> list[str]:
    def is_public(name: str) -> bool:
        if node.name in _PUBLIC_MEMBERS:
            return name in _PUBLIC_MEMBERS[node.name]
        return not name.startswith("_") or name in _SHOWN_SPECIAL_METHODS

    bases = f"({', '.join(map(ast.unparse, node.bases))})" if node.bases else ""
    body = []
    for member in node.body:
        if isinstance(member, ast.AnnAssign) and is_public(ast.unparse(member.target)):
            body.append(ast.unparse(member))
        elif isinstance(member, ast.FunctionDef) and is_public(member.name):
            lines = _format_function(member)
            body += ["", *lines] if lines else []
    members = [f"    {line}".rstrip() for line in body]
    return [f"class {node.name}{bases}:", *_format_docstring(node), *members]


def _format_definition(definition: Any, aliases: dict[str, Any]) -> str:
    """Format a function or a class, and add the type aliases that it uses to `aliases`."""
    [node] = ast.parse(textwrap.dedent(inspect.getsource(definition))).body
    assert isinstance(node, ast.ClassDef | ast.FunctionDef)
    lines = _format_class(node) if isinstance(node, ast.ClassDef) else _format_function(node)
    text, namespace = "\n".join(lines), vars(sys.modules[definition.__module__])
    for name in re.findall(r"\b[A-Z]\w+", text):
        if isinstance(alias := namespace.get(name), TypeAliasType) and str(
            alias.__module__
        ).startswith("lshdb"):
            aliases[name] = alias.__value__
    text = text.replace("HitId", "Id")
    # A default that is a constant of the module is shown as its value.
    return re.sub(r"(?<== )_?[A-Z][A-Z_]+\b", lambda name: repr(namespace.get(name[0], ...)), text)


def _format_alias(name: str, value: Any) -> str:
    text = re.sub(r"numpy\._typing\.[\w.]*\.|collections\.abc\.|typing\.|uuid\.", "", repr(value))
    return f"type {name} = {text}"


def render_page(page: str) -> str:
    """Return `page` with the text after HEADING generated anew."""
    sections = [page[: page.index(HEADING)] + HEADING.rstrip(), _INTRODUCTION]
    definitions = {name: getattr(lshdb, name) for name in lshdb.__all__}
    aliases: dict[str, Any] = {}
    # Functions come first. The table above the heading covers the errors.
    for name in sorted(definitions, key=lambda name: inspect.isclass(definitions[name])):
        definition = definitions[name]
        if not (inspect.isclass(definition) and issubclass(definition, lshdb.Error)):
            sections += [f"### {name}", f"```py\n{_format_definition(definition, aliases)}\n```"]
    alias_lines = "\n".join(_format_alias(*entry) for entry in sorted(aliases.items()))
    sections += ["### Type aliases", f"```py\n{alias_lines}\n```"]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(PAGE.read_text("utf-8")), "utf-8")
