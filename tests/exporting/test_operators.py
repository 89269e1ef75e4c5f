"""An ONNX file gives torch's results on values that no example had: signs, zeros, ties, extremes and no rows."""

import re

import pytest
import torch
from torch.nn import functional as F
from torch_geometric.data import Data

import padlight
from padlight.exporting.onnx import operators

from export_support import Net, loaded, needs_export
from onnx_support import (
    CASES,
    ROUNDED,
    accepted,
    drawn,
    export,
    first_difference,
    hard_inputs,
    harmless,
    inputs_of,
    parts_of,
)

pytestmark = needs_export
# onnxruntime has no kernels for these, or would take a Python float as a float32.
REFUSED = {
    torch.float64: r"erf|\.a?tan2?\(|a(sin|cos|tan)h?\(|(sin|cos)h\(|gelu\(a\)|conv|avg_pool|\(n \+ 1\)",
    torch.int64: r"conv|pool|linear|addmm",
}
REFUSED.update(dict.fromkeys([torch.int32, torch.bool], REFUSED[torch.int64]))


def test_a_confident_logit_and_a_straight_angle_keep_their_values(tmp_path):
    model = Net(lambda _, b: {"logp": F.logsigmoid(b.x), "angle": torch.atan2(b.pos[:, 0], -b.pos[:, 1]), "x": b.x})
    graphs = [Data(x=torch.randn(n, 1), pos=torch.randn(n, 2)) for n in (3, 4)]
    padlight.export(model, graphs, tmp_path / "model.onnx")
    hard = Data(x=torch.tensor([[-17.0], [-20], [-200]]), pos=torch.tensor([[0.0, 1], [-0.0, 1], [1, 0]]))
    expected = {f"output_{name}": value for name, value in model(hard).items()}
    torch.testing.assert_close(loaded(tmp_path / "model.onnx")(hard.to_dict()), expected)


@pytest.fixture
def met(monkeypatch):
    """The names of the operators that exports rewrite, decompose or keep."""
    names, convert = set(), operators.in_known_operators
    decompose = torch.export.ExportedProgram.run_decompositions

    def noting(operator, function):
        return lambda *args, **options: names.add(operators.name_of(operator)) or function(*args, **options)

    def decompose_noting(program, table):
        return decompose(program, {operator: noting(operator, each) for operator, each in table.items()})

    def convert_noting(program):
        with monkeypatch.context() as patch:
            patch.setattr(torch.export.ExportedProgram, "run_decompositions", decompose_noting)
            program = convert(program)
        names.update(operators.name_of(node.target) for node in program.graph.nodes if node.op == "call_function")
        return program

    monkeypatch.setattr("padlight.exporting.formats.in_known_operators", convert_noting)
    return names


def differences(dtype, path, cases=CASES):
    inputs = {is_rounded: list(hard_inputs(dtype, is_rounded)) for is_rounded in (False, True)}
    example, found = harmless(dtype)[0], {}
    cases = [each for each in cases if accepted(each, example) is not None]
    cases = [each for each in cases if dtype not in REFUSED or not re.search(REFUSED[dtype], each)]
    assert cases
    for start in range(0, len(cases), 60):  # An export costs seconds, however small it is.
        group = cases[start : start + 60]
        export(group, dtype, path)
        for expression, part in zip(group, parts_of(path)):
            found[expression] = first_difference(expression, part, inputs[expression in ROUNDED])
    return {expression: problem for expression, problem in found.items() if problem}


@pytest.mark.slow
def test_every_operator_that_is_let_through_agrees_with_torch(met, tmp_path):
    on_integers = [each for each in CASES if accepted(each, harmless(torch.float32)[0]) is None]
    assert all(accepted(each, harmless(torch.int64)[0]) is not None for each in on_integers)
    found = [
        differences(torch.float32, tmp_path / "a.onnx"),
        differences(torch.int64, tmp_path / "b.onnx", on_integers),
    ]
    unswept = sorted({*operators.TRANSLATED, *operators.DECOMPOSED, *operators.REWRITES} - met)
    assert (found, unswept) == ([{}, {}], [])


@pytest.mark.slow
@pytest.mark.rotated
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.bool, torch.float16, torch.int32], ids=str)
def test_they_agree_in_other_dtypes(dtype, tmp_path):
    is_widened = dtype in (torch.float16, torch.int32)  # These run in the kernels of float32 and int64.
    assert differences(dtype, tmp_path / "model.onnx", CASES[::4] if is_widened else CASES) == {}


@pytest.mark.slow
def test_a_negative_index_or_count_raises_as_in_torch(tmp_path):
    onnxruntime, data = pytest.importorskip("onnxruntime"), drawn(torch.ones(1), 3)
    cases = ["a.index_select(0, i)", "a.gather(0, i[:, None])", "F.embedding(i, a)", "a.index_add(0, i, b)"]
    cases += ["a.scatter(0, i[:, None], 1)", "a.scatter_reduce(0, i[:, None], b, 'amax')", "i.bincount()"]
    cases += ["a.repeat_interleave(i, 0)"]
    export(cases, torch.float32, tmp_path / "model.onnx")
    data.i = torch.tensor([2, -1, 1])
    for expression, part in zip(cases, parts_of(tmp_path / "model.onnx")):
        assert accepted(expression, data) is None
        session = onnxruntime.InferenceSession(part)
        with pytest.raises(Exception, match=r"(?i)out of (data bounds|range)"):
            session.run(None, inputs_of(session, data))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "dtype", "message"),
    [
        ("a.erfc()", torch.float32, "aten.erfc.*not known to compute as torch does"),
        ("a.unique()", torch.float32, r"unique values of floats.*instead\.$"),
        ("a.prod(0)", torch.int64, "varying number of integers"),
        ("a * (1 / n)", torch.float64, "Python float"),
        ("a.atan()", torch.float64, "cannot load it.*Atan"),
    ],
)
def test_what_onnxruntime_would_compute_otherwise_is_refused(expression, dtype, message, tmp_path):
    with pytest.raises(padlight.TraceError, match=message):
        export([expression], dtype, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
