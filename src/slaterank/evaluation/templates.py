"""The HTML reports' templates, which escape whatever users have named."""

import jinja2


def template(name: str) -> jinja2.Template:
    """By its path in the package."""
    loader = jinja2.PackageLoader("slaterank", "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template(name)
