"""Renders the report templates. Every value is escaped."""

from typing import Any

import jinja2

from lshdb.formats.escaping import encode_json, escape_control_characters
from lshdb.report import charts

_MAX_META_CHARACTERS = 400


def render_template(name: str, **variables: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(width=charts.WIDTH, height=charts.HEIGHT)
    environment.filters.update(
        count="{:,}".format,
        printable=lambda value: escape_control_characters(str(value), keep_lines=True),
        abbreviate_json=lambda meta: encode_json(meta).decode()[:_MAX_META_CHARACTERS],
    )
    return environment.get_template(name).render(**variables).encode()
