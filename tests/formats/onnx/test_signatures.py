"""The table of operators, against the references. Run this file to write the table anew."""

from pathlib import Path

import pytest

from tensorio.formats.onnx import signatures
from tensorio.schemas import onnx as schema
from tests.support.onnx_models import onnx

runtime = pytest.importorskip("onnxruntime.capi._pybind_state")

TABLE = Path(signatures.__file__).with_name("signatures.txt")
HEADER = "# One row for each version of an operator that changed its signature. `signatures.py` says how to read it.\n"
FIELDS = {code: name for name, code in schema.ATTRIBUTE_TYPES.items()}
TYPES = {f"tensor({name.lower()})": dtype for name, dtype, _ in schema.DATA_TYPES.values()}


def row(operator):
    if operator.deprecated:
        return "removed"
    allowed = {rule.type_param_str: rule.allowed_type_strs for rule in operator.type_constraints}
    letters, spare = {}, {"float": list("FGHKLM"), "int": list("IJNOPQ"), "": list("TUVWXYZ")}

    def parameter(formal):
        name = formal.type_str
        dtypes = [TYPES.get(text, "other") for text in allowed.get(name, [name])]
        mark = {"Single": "", "Optional": "?", "Variadic": "*"}[formal.option.name]
        if not formal.is_homogeneous:
            return "_" + mark
        if len(dtypes) == 1 and dtypes != ["other"]:
            return dtypes[0] + mark
        kind = next(kind for kind in spare if all(kind in dtype for dtype in dtypes))
        if name not in letters:
            letters[name] = spare[kind].pop(0)
        return letters[name] + mark

    attributes = [f"{name}:{FIELDS[int(a.type)]}{'!' * a.required}" for name, a in sorted(operator.attributes.items())]
    return " ".join([*map(parameter, operator.inputs), ">", *map(parameter, operator.outputs), "|", *attributes])


def table():
    """The standard's operators, and those that only onnxruntime adds to its domains, whose signatures are left open."""
    rows = {(o.domain, o.name, o.since_version): row(o) for o in onnx.defs.get_all_schemas_with_history()}
    for o in runtime.get_all_operator_schema():
        if not o.deprecated and rows.get(key := (o.domain, o.name, o.since_version), "removed") == "removed":
            rows[key] = "any"
    lines, last = [HEADER], None
    for (domain, name, version), text in sorted(rows.items()):
        if domain in ("", "ai.onnx.ml") and (domain, name, text) != last:
            lines.append(f"{domain}{':' * bool(domain)}{name} {version} {text}\n")
        last = domain, name, text
    return "".join(lines)


def test_the_table_is_that_of_the_references():
    if onnx.defs.onnx_opset_version() != signatures.LATEST_OPSETS[""]:
        pytest.skip("the table is of another release of onnx")
    assert TABLE.read_text("utf-8") == table()


if __name__ == "__main__":
    TABLE.write_text(table(), "utf-8")
