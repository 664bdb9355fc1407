"""Assigns the inputs in a step's label to the parameters of its operation."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from governor.contracts.schema_view import ANY_VALUE, SchemaView
from governor.plan_format.references import Reference, Splice, references_in, template_leaves
from governor.util.messages import quoted, shorten

_URL_FORMATS = ("uri", "uri-reference", "iri", "iri-reference")


def bind_inputs(
    inputs: Iterable[Reference], args: Mapping[str, Any], parameters: SchemaView | None
) -> tuple[dict[str, Any], list[str]]:
    """Return `args` plus the inputs that it does not mention, and a message for each that cannot be bound."""
    bound, problems, schema = dict(args), [], parameters or ANY_VALUE
    used = {(each.source, each.name) for each in references_in(bound)}
    unbound = [each for each in inputs if (each.source, each.name) not in used]
    # Text that was probably meant as a reference: `sales`, or `{sales}` anywhere in a string.
    texts = [leaf for leaf in template_leaves(bound) if isinstance(leaf, str)]
    literal_names = {name for text in texts for name in (text, *re.findall(r"\{([\w.]++)\}", text))}
    for each in unbound:
        name = each.parameter
        if name not in schema.keys and len(unbound) == 1:
            missing = [key for key in schema.required if key not in bound]
            candidates = missing or (list(schema.keys) if not args else [])
            name = candidates[0] if len(candidates) == 1 else name
        if name not in bound and (name in schema.keys or (schema.allows_key(name) and not args)):
            bound[name] = each
        elif each.dotted in literal_names or (name in args and not any(references_in(args[name]))):
            problems.append(
                f"`args` has a fixed value in place of the input {quoted(each)}. "
                f"Write {quoted('$' + each.dotted)}, or take it out of `input:`."
            )
        elif not args:  # With `args`, an input that has no parameter only orders the steps.
            cause = "is the second for its parameter" if name in bound else "has no parameter of its name"
            known = f"Its parameters are: {shorten(', '.join(schema.keys), 300)}." if schema.keys else ""
            hint = f"Place it with `args`. {known}" if known or not parameters else "Use an arrow for order."
            problems.append(f"The input {quoted(each)} {cause}. {hint}".strip())
    for name, value in bound.items():
        formats = schema.child(name).get_all("format") if isinstance(value, Splice) else []
        if any(each in _URL_FORMATS for each in formats):
            bound[name] = Splice(value.parts, url=True)
    return bound, problems
