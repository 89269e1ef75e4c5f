"""The samples and the faulty inputs with which torch tests its own operators and modules, as calls to replay."""

import functools
import itertools
import re
from unittest import mock

import hypothesis
import torch
from torch import Tensor

from padlight.lowering.tensor import Facts, flat_arguments, map_arguments

from replay_support import REFUSED, Call, is_size, outcomes, paddings, variations

_MOST_ENTRIES = 3000
_AXES = (0, -1, 0, 1)
# Their results are memory that nothing has written.
_WITHOUT_VALUES = r"(new_)?empty.*"
# These kernels go beyond their memory if the sizes or lengths that they are given do not fit together.
_UNSAFE = r"_segment_reduce.*|.*(flash|efficient)_attention.*"
# The variations on which torch itself gives no answer to go by. Without rows, these kernels crash, return unwritten
# memory or another shape or dtype, or skip an argument or a check. index_fill cannot differentiate a negative index,
# rows with NaN have no order, and LAPACK raises for an infinity or not, by whether it is asked for singular vectors.
_LEFT_OUT = {
    "0 distinct rows": r"(?i)addmv|bincount|index_add|nn\..*(pdist|multi.*margin.*|adaptive_?avg.*|product_attention)",
    "a negative index": r"index_fill",
    "NaN": r"unique",
    **dict.fromkeys(["infinities", "only -inf"], r"norm\.nuc"),
}
if torch.__version__ >= "2.14":  # Its quantile no longer sorts, so another of the tied entries gets the gradient.
    _LEFT_OUT.update({"ties": r"quantile", "only -inf": r"norm\.nuc|quantile"})
# Which entries a NaN or an infinity among the inputs reaches depends on the order in which torch's kernel works. On
# such inputs, these are compared where both sides are finite.
_SPREADING_NAN = (
    r"(?i)(var|std)_mean.*|(masked\.)?prod|norm\.inf|linalg\.vector_norm"
    r"|nn\..*(conv\dd|pdist|instance_norm|dot_product_attention)|nn\.NLLLoss"
)


@functools.lru_cache(maxsize=None)
def entries():
    """By name, torch's operators and modules. Importing them changes settings that other tests rely on."""
    with mock.patch("torch.backends.disable_global_flags"), torch.random.fork_rng([]):
        from torch.testing._internal import common_methods_invocations, common_modules
    hypothesis.settings.load_profile("quick")
    common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    operators = {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in common_methods_invocations.op_db}
    return {**operators, **{module.name: module for module in common_modules.module_db}}


def outcomes_of(name, samples):
    """Yields a description, the variation and its outcome, for about ``samples`` of an entry's samples."""
    info = entries()[name]
    traits = {
        "has_values": not re.fullmatch(_WITHOUT_VALUES, name),
        "left_out": tuple(label for label, names in _LEFT_OUT.items() if re.fullmatch(names, name)),
        "spreads_nan": bool(re.fullmatch(_SPREADING_NAN, name)),
    }
    if not re.fullmatch(_UNSAFE, name):
        torch.manual_seed(0)
        yield from (_of_module if hasattr(info, "module_cls") else _of_operator)(info, samples, traits)


def _flat(function, *arguments):
    """``function`` as one of the leaves of its ``arguments``, and those leaves."""

    def of_leaves(*leaves):
        waiting = iter(leaves)
        return function(*map_arguments(lambda _: next(waiting), arguments))

    return of_leaves, flat_arguments(arguments)


def _first(leaves):
    return next((x for x in leaves if isinstance(x, Tensor) and x.dim()), None)


def _can_be_padded(leaves):
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    if not tensors:
        return any(map(is_size, leaves))
    is_plain = all(x.layout == torch.strided and x.is_cpu and x.numel() <= _MOST_ENTRIES for x in tensors)
    return is_plain and _first(leaves) is not None and _first(leaves).numel() > 0


def _spread(items, count):
    """``count`` of the ``items``, from the first to the last."""
    places = {round(number * (len(items) - 1) / max(count - 1, 1)) for number in range(count)}
    return [items[place] for place in sorted(places) if items]


def _with_sorted_bounds(op, place):
    """The result of a search is not defined for any others."""

    def call(*args, **kwargs):
        bounds = args[place].detach()
        bounds = (torch.where(bounds.isnan(), 0, bounds) if bounds.is_floating_point() else bounds).sort()[0]
        return op(*args[:place], bounds, *args[place + 1 :], **kwargs)

    return call


def _with_a_value_for_each_key(op):
    """Torch's kernel takes that on trust."""

    def call(query, key, value, *args, **kwargs):
        if min(key.dim(), value.dim()) > 1 and key.size(-2) != value.size(-2):
            raise RuntimeError("The numbers of keys and of values differ.")
        return op(query, key, value, *args, **kwargs)

    return call


def _plainly(op):
    return lambda input, args, kwargs: op(input, *args, **kwargs)


def _on_a_copy(op):
    """An operator may write to its input, and that is a result too."""

    def call(input, args, kwargs):
        input = input.clone() if isinstance(input, Tensor) else input
        return op(input, *args, **kwargs), input

    return call


def _then_written(op, is_transposed):
    """A write to the result shows whether it is a view of the input, which may depend on how that lies in memory."""

    def call(input, args, kwargs):
        if isinstance(input, Tensor):
            is_turned = is_transposed and input.dim() > 1
            input = input.mT.clone(memory_format=torch.contiguous_format).mT if is_turned else input.clone()
        results = op(input, *args, **kwargs)
        with torch.no_grad():
            for y in flat_arguments(results)[:1]:
                if isinstance(y, Tensor):
                    y.fill_(1)
        return results, input

    return call


def _facts_of_ascending(dims):
    has_entries = all(type(size) is int for size in dims[:-1])
    return Facts((0, 99), 1, dims[-1] - 1 if has_entries else None, True, (dims[-1],))


def _with_ascending_rows(calls):
    """Each with the indices 0, 1, 2 and so on in the rows of its first tensor, of which the lowering knows much."""
    for name, call in calls:
        if name == "as given" or "distinct" in name:
            leaves, first = list(call.leaves), call.places[0][0]
            leaves[first] = torch.arange(leaves[first].size(-1)).expand(leaves[first].shape).clone()
            yield name, call._replace(leaves=leaves)


def _described(label, call, found):
    shapes = [list(x.shape) if isinstance(x, Tensor) else x for x in call.leaves]
    return [(f"{label} {shapes!s:.200} padded at {call.places}", *each) for each in found]


def _replayed(label, function, leaves, axis, traits, is_wide=False, is_index=False):
    """If ``axis`` is refused, the first one is padded instead, which most functions take for their rows."""
    found = []
    for call in paddings(function, leaves, axis):
        call = call._replace(**traits)
        # Some kernels change their method beyond a size that only the padding may reach.
        slots = [x.numel() * (30 / call.count) ** len(call.axes(n)) for n, x in enumerate(leaves) if torch.is_tensor(x)]
        capacity = max(call.count + 2, 30 if is_wide and max(slots, default=0) < _MOST_ENTRIES else 0)
        calls = variations(call, capacity)
        if is_index:
            found += _described(label, call, outcomes(_with_ascending_rows(calls), capacity, _facts_of_ascending))
        else:
            found += _described(label, call, outcomes(calls, capacity))
    if axis and all(each[2] == REFUSED for each in found):
        found += _replayed(label, function, leaves, 0, traits, is_wide, is_index)
    return found


def _faulty(cases):
    """Each is made once with its first dimension padded, and once with its last."""
    for function, leaves in cases:
        if _can_be_padded(leaves) and _first(leaves) is not None:
            first = next(number for number, x in enumerate(leaves) if x is _first(leaves))
            for axis in {0, leaves[first].dim() - 1}:
                call = Call(function, leaves, ((first, axis),))
                yield from _described("error", call, outcomes([("faulty", call)], call.count + 2))


def _samples(info, dtype, requires_grad=False):
    if dtype not in info.supported_dtypes("cpu"):
        return []
    samples = itertools.islice(info.sample_inputs_func(info, "cpu", dtype, requires_grad), 300)
    given = [(sample.input, sample.args, sample.kwargs) for sample in samples]
    given = [(each, _first(flat_arguments(each))) for each in given if _can_be_padded(flat_arguments(each))]
    return [each for each, x in given if x is None or x.numel() > 2] or [each for each, _ in given]


def _of_operator(info, samples, traits):
    forms = [("function", info.op), ("method", info.method_variant), ("in place", info.inplace_variant)]
    forms += [("operator", info.operator_variant), *((alias.name, alias.op) for alias in info.aliases)]
    forms = [(name, op) for name, op in forms if op is not None]
    if info.name in ("searchsorted", "bucketize"):
        forms = [("function", _with_sorted_bounds(info.op, int(info.name == "bucketize")))]
    if info.name.endswith("dot_product_attention"):
        forms = [("function", _with_a_value_for_each_key(info.op))]
    op, is_refused = forms[0][1], True
    samples = min(samples, 2) if type(info).__name__ == "UnaryUfuncInfo" else samples
    floats = _samples(info, torch.float64, info.supports_autograd) or _samples(info, torch.float32)
    for number, sample in enumerate(_spread(floats, samples)):
        name, form = forms[number % len(forms)] if isinstance(sample[0], Tensor) else forms[0]
        found = _replayed(name, *_flat(_on_a_copy(form), *sample), _AXES[number % 4], traits, is_wide=number % 2 == 0)
        is_refused &= all(each[2] == REFUSED for each in found)
        yield from found
    if floats and is_refused:
        return
    for number, sample in enumerate(_spread(_samples(info, torch.float64)[::-1], (samples + 1) // 2)):
        yield from _replayed("written", *_flat(_then_written(op, number % 2 == 0), *sample), -(number // 2), traits)
    for number, sample in enumerate(_spread(_samples(info, torch.long)[::-1], (samples + 1) // 2)):
        function, leaves = _flat(_plainly(op), *sample)
        is_index = number % 3 != 1 and getattr(_first(leaves), "dtype", None) == torch.long
        yield from _replayed("integers", function, leaves, -number, traits, is_index=is_index)
    for sample in _spread(_samples(info, torch.bool)[::-1], samples // 4):
        yield from _replayed("flags", *_flat(_plainly(op), *sample), 0, traits)
    errors = (each.sample_input for each in (info.error_inputs_func(info, "cpu") if info.error_inputs_func else ()))
    yield from _faulty(_flat(_plainly(info.op), each.input, each.args, each.kwargs) for each in errors)


def _as_function(info, sample, is_training):
    """The weights are arguments, so that they get gradients, and the buffers are results."""
    made, given = sample.constructor_input, sample.forward_input
    module = info.module_cls(*made.args, **made.kwargs).double().train(is_training)
    if getattr(module, "has_uninitialized_params", bool)():
        module(*given.args, **given.kwargs)

    statistics = {name: buffer for name, buffer in module.named_buffers() if buffer.is_floating_point()}
    counters = {name: int(buffer) for name, buffer in module.named_buffers() if name not in statistics}

    def call(args, kwargs, weights, buffers):
        buffers = {name: buffer.clone() for name, buffer in buffers.items()}
        buffers.update({name: torch.full((), count) for name, count in counters.items()})
        return torch.func.functional_call(module, {**weights, **buffers}, tuple(args), kwargs), buffers

    return _flat(call, given.args, given.kwargs, dict(module.named_parameters()), statistics)


def _of_module(info, samples, traits):
    options = {"device": "cpu", "dtype": torch.float64, "requires_grad": True, "training": True}
    given = [each for each in info.module_inputs_func(info, **options) if each.forward_input is not None]
    given = [each for each in given if _can_be_padded(flat_arguments(each.forward_input.args))]
    for number, sample in enumerate(_spread(given, samples)):
        yield from _replayed(sample.desc, *_as_function(info, sample, number % 3 != 2), _AXES[number % 4], traits)
    errors = info.module_error_inputs_func(info, **options) if getattr(info, "module_error_inputs_func", None) else ()
    errors = [each.module_error_input for each in errors if each.error_on.name == "FORWARD_ERROR"]
    yield from _faulty(_as_function(info, each, True) for each in errors)
