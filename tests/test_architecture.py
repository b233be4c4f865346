"""Only `operators/linear/` and `pnp_wne/modalities/` may branch on the kind of an operator.

This rule keeps the addition of a modality to one file and one registration.
"""

import ast
import inspect
import re
from pathlib import Path

import deepinv
import pytest

from pnp_wne.operators import LinearOperator

REPOSITORY_ROOT = Path(__file__).parents[1]
SOURCE_DIRECTORIES = ("operators", "samplers", "pnp_wne", "recipes", "benchmarks")
PERMITTED_DIRECTORIES = ("operators/linear", "pnp_wne/modalities")

OPERATOR_FLAGS = {
    "channel_weights",
    "deconvolves_a_volume",
    "has_closed_form",
    "has_complex_dtype",
    "has_fast_normal_operator",
    "has_image_domain_output",
    "is_generic",
    "is_identity",
    "is_lowpass",
    "is_well_conditioned",
    "runs_on_host",
}
# Tiles, microscopes and parsed arguments have attributes with these names too.
AMBIGUOUS_OPERATOR_FLAGS = {"output_window", "psf"}
OPERATOR_VARIABLE_PATTERN = re.compile(r"(.*_)?(operator|physics|blur|convolution)")


def get_identifier(node):
    """Return the last component of a dotted name, or "" for any other node."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def collect_identifiers(*nodes):
    """Return every name and attribute name in the given expressions, of which any may be None."""
    return {get_identifier(child) for node in nodes if node is not None for child in ast.walk(node)} - {""}


def collect_operator_class_names(trees):
    """Return the names of `LinearOperator`, deepinv's physics classes, their subclasses, and aliases of these."""
    names = {LinearOperator.__name__}
    for name, value in inspect.getmembers(deepinv.physics, inspect.isclass):
        if issubclass(value, deepinv.physics.Physics):
            names.add(name)

    definitions = []
    for tree in trees:
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                definitions.append((node.name, {get_identifier(base) for base in node.bases}))
            elif isinstance(node, ast.alias) and node.asname is not None:
                definitions.append((node.asname, {node.name}))
        for node in tree.body:
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Tuple | ast.BinOp | ast.Dict | ast.Set):
                definitions.append((get_identifier(node.targets[0]), collect_identifiers(node.value)))
    while new_names := {name for name, referenced in definitions if referenced & names} - names:
        names |= new_names
    return names


def collect_operator_variable_names(tree, class_names):
    """Return the variables that are annotated with an operator class or assigned from an operator variable."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.arg) and collect_identifiers(node.annotation) & class_names:
            names.add(node.arg)
        elif isinstance(node, ast.AnnAssign) and collect_identifiers(node.annotation) & class_names:
            names.add(get_identifier(node.target))
        elif isinstance(node, ast.Assign) and OPERATOR_VARIABLE_PATTERN.fullmatch(get_identifier(node.value)):
            names.add(get_identifier(node.targets[0]))
    return names - {""}


def is_call_of(node, *function_names):
    """Return whether `node` calls a function or method with one of these names."""
    return isinstance(node, ast.Call) and get_identifier(node.func) in function_names


def is_flag_read(node, variable_names):
    """Return whether `node` reads a flag, given the names of the variables that are known to hold operators."""
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        owner = get_identifier(node.value)
        attribute = node.attr
    elif is_call_of(node, "getattr", "hasattr") and isinstance(node.args[1], ast.Constant):
        owner = get_identifier(node.args[0])
        attribute = node.args[1].value
    else:
        return False
    if attribute in AMBIGUOUS_OPERATOR_FLAGS:
        return owner in variable_names or OPERATOR_VARIABLE_PATTERN.fullmatch(owner) is not None
    return attribute in OPERATOR_FLAGS


def collect_tested_class_names(node):
    """Return the identifiers against which `node` tests the class of a value; none if it is not such a test."""
    if is_call_of(node, "isinstance", "issubclass"):
        return collect_identifiers(node.args[1])
    if is_call_of(node, "register"):
        return collect_identifiers(*node.args[:1])
    if isinstance(node, ast.MatchClass):
        return collect_identifiers(node.cls)
    if isinstance(node, ast.Compare):
        operands = [node.left, *node.comparators]
        if any(is_call_of(operand, "type") or get_identifier(operand) == "__class__" for operand in operands):
            return collect_identifiers(*operands)
    if isinstance(node, ast.Subscript) and is_call_of(node.slice, "type"):
        return collect_identifiers(node.value)
    if isinstance(node, ast.FunctionDef) and "register" in map(get_identifier, node.decorator_list):
        # singledispatch takes the class from the annotation of the first annotated parameter.
        annotations = [parameter.annotation for parameter in node.args.args if parameter.annotation is not None]
        return collect_identifiers(*annotations[:1])
    return set()


def find_violations(tree, class_names):
    """Return the nodes of a module that read an operator's flag or test its class."""
    variable_names = collect_operator_variable_names(tree, class_names)
    return [
        node
        for node in ast.walk(tree)
        if is_flag_read(node, variable_names) or collect_tested_class_names(node) & class_names
    ]


def list_repository_violations(root):
    """Return one "path:line: code" entry for each violation outside `PERMITTED_DIRECTORIES`."""
    trees = {}
    for directory in SOURCE_DIRECTORIES:
        paths = sorted((root / directory).rglob("*.py"))
        assert paths, f"{directory} has no source files: update SOURCE_DIRECTORIES."
        for path in paths:
            trees[path.relative_to(root)] = ast.parse(path.read_text(encoding="utf-8"))
    class_names = collect_operator_class_names(trees.values())
    return [
        f"{path}:{node.lineno}: {ast.unparse(node).splitlines()[0]}"
        for path, tree in trees.items()
        if not any(path.is_relative_to(directory) for directory in PERMITTED_DIRECTORIES)
        for node in find_violations(tree, class_names)
    ]


def test_operator_flags_and_classes_are_tested_only_in_the_permitted_directories():
    violations = list_repository_violations(REPOSITORY_ROOT)
    assert not violations, "Move these decisions to a Modality or to operators/linear:\n" + "\n".join(violations)


def test_every_optional_attribute_of_linear_operator_is_a_listed_flag():
    defaults = {name for name, value in vars(LinearOperator).items() if value is None or isinstance(value, bool)}
    assert {name for name in defaults if not name.startswith("_")} <= OPERATOR_FLAGS | AMBIGUOUS_OPERATOR_FLAGS


@pytest.mark.parametrize(
    ("source", "expected_count"),
    [
        ("a.is_identity or a.is_lowpass", 2),
        ("getattr(a, 'runs_on_host', False)", 1),
        ("problem.operator.psf", 1),
        ("a = problem.operator\na.output_window", 1),
        ("def f(a: LinearOperator): return a.psf", 1),
        ("isinstance(a, Tensor | deepinv.physics.Blur)", 1),
        ("class Custom(LinearOperator): ...\nisinstance(a, Custom)", 1),
        ("from deepinv.physics import Blur as Alias\nisinstance(a, Alias)", 1),
        ("CLASSES = (Blur, MRI)\nisinstance(a, CLASSES)", 1),
        ("type(a) in (Blur, MRI)", 1),
        ("HANDLERS = {Blur: f}\nHANDLERS[type(a)]", 1),
        ("match a:\n    case Blur(): ...", 1),
        ("@estimate.register\ndef _(a: Blur): ...", 1),
        ("estimate.register(Blur, f)", 1),
        ("operators.psf(1.4), arguments.psf, tile.output_window", 0),
        ("isinstance(y, Tensor), type(operator).__name__, Blur(kernel)", 0),
        ("type(model) is GaussianNoise", 0),
    ],
)
def test_find_violations_detects_each_form_of_test(source, expected_count):
    tree = ast.parse(source)
    assert len(find_violations(tree, collect_operator_class_names([tree]))) == expected_count
