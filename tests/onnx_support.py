"""Expressions over all operators that may go into an ONNX file, and the hard values that they are swept on.

In an expression, ``a`` and ``b`` are ``[n, 4]`` tensors of the swept dtype, ``f`` is one of float32, and ``m`` is a
mask. ``i`` has ``n`` row numbers with repeats, ``p`` is a permutation of the rows, and ``j`` has column numbers.
"""

import contextlib
import math

import torch
import torch.nn.functional as F
from torch_geometric.data import Data

import padlight

from export_support import Net


def cases(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


def each(pattern, names):
    return [pattern.replace("@", name) for name in names.split()]


# These must agree in each element, and in the sign of a zero.
EXACT = [
    *each("a.@()", "abs neg exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal square sigmoid erf sign sgn"),
    *each("a.@()", "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh floor ceil round trunc deg2rad"),
    *each("a.@()", "isnan isinf isfinite isposinf isneginf signbit logical_not bitwise_not nan_to_num nonzero"),
    *each("a.@()", "rad2deg double float half bool tril triu diagonal diag_embed"),
    *each("a @ b", "+ - * / == != < <= > >= & | ^ // % **"),
    *each("a @ 3", "+ - * / == != < <= > >= & | ^ // % **"),
    *each("a @ -0.1", "+ - * / == < // % **"),
    *each("a @ f", "+ * / == <"),
    *each("3 @ a", "- / // % **"),
    *each("a ** @", "0 1 2 -1 -2 0.5 -0.5 1.5"),
    *each("a.@(b)", "atan2 hypot copysign fmod logical_and logical_or logical_xor heaviside xlogy isclose"),
    *each("torch.ops.aten.@.Scalar(a, 3)", "add sub mul div floor_divide"),
    *cases("""
    a + 1e-10; a * 0; a + 0; a * 1; a / 1; a.add(b, alpha=2); a.sub(b, alpha=2); torch.rsub(a, b); a.copysign(-1)
    a.fmod(-3); a // -3; a % -3; a.div(b, rounding_mode='trunc'); a.div(b, rounding_mode=None)
    torch.ops.aten.div.Scalar_mode(a, 3, rounding_mode='floor'); a.round(decimals=1); a.round(decimals=-1)
    a.log2().floor(); (-a).atan2(b); a.nan_to_num(1, 2, 3); a * a.sigmoid(); 1 / a * b
    a.nan_to_num(0, 0, 0).clamp(0, 100).long(); a.nan_to_num(0, 0, 0).clamp(-100, 100).int()
    torch.where(m, a, b); torch.where(~m, a, b); torch.where(m, a, 0.1); torch.where(m, 1, a); torch.where(m, a, f)
    a.masked_fill(m, -math.inf); a.masked_fill(m, 0); a.masked_fill(m, b[0, 0]); a.masked_fill(m, -0.0)
    a.new_full((2, 3), 0.1); a.new_ones(2); a.new_zeros(n, 2); torch.full_like(a, -math.inf); torch.ones_like(a)
    torch.zeros_like(a); torch.empty_like(a).fill_(3); a.new_empty(n).zero_(); a.clone().fill_(b[0, 0])
    torch.ones(n); torch.zeros(2, n); torch.eye(3); torch.eye(n, 3); torch.full((n,), 1e-50, dtype=torch.float64)
    torch.arange(n); torch.arange(1, n + 1); torch.arange(9, 0, -2) * n; torch.arange(0, 1, 0.1, dtype=a.dtype)
    a + torch.tensor([1, 2, 3, 4]); a.clone().copy_(f[:1] > 0); a.detach()
    a.t(); a.transpose(0, 1).reshape(-1); a.view(n, 2, 2).permute(2, 0, 1); a[:, None].expand(-1, 3, -1); a.flip(0)
    a.flip(0, -1); a.repeat(2, 1, 3); a.roll(1, 1); a[:, 1]; a[:, -1]; a[:, 1::2]; a[:, -9:-1]; a[:, :1].squeeze(1)
    a[0, :1].squeeze(); a.split(3, 1)[1]; a.split([1, 3], -1)[1]; a.chunk(2, 1)[1]; a.unbind(1)[2]; a[...]
    torch.cat([a, b]); torch.cat([a, f], -1); torch.cat([a[:, :0], b], 1); torch.stack([a, b], 1); F.pad(a, (1, 2))
    F.pad(a, (1, -1, 0, 2), value=3); a.repeat_interleave(2, 1); a.view(n, 2, 2).diagonal(1, 1, 2)
    torch.block_diag(a, b); a.slice_scatter(b[:, :2], 1, 1, None, 2); a.select_scatter(b[:, 0], 1, -1)
    a[i]; a[-1 - i]; a[i, j[:, 0]]; a[:, j[0]]; a[i[:, None], j]; a[m]; a[m[:, 0]]
    a.view(n, 2, 2)[i, :, j[:, 0] % 2]
    a.index_select(0, i); a.index_select(-1, j[:, 0].int()); a.gather(1, j); a.gather(0, i[:, None].expand(-1, 2))
    F.embedding(i, a); a.take(i); F.one_hot(j, 4); torch.isin(a, b[0]); a.index_fill(0, i, 2); a.index_copy(0, p, b)
    a.index_put((p,), b); a.index_put((-1 - p, j[:, 0]), b[:, 0]); a.index_put((i,), b[0]); a.index_put((m,), b[0, 0])
    a.index_put((m[:, 0],), b[0]); a.index_put((m,), b[m]); a.index_put((m[:, 0],), b[m[:, 0]])
    put(a, (slice(None), [3, 0]), b[:, :2]); put(a, (slice(None), slice(1, 3)), b[:, :2]); put(a, m, 1)
    torch.empty(n, 4, dtype=a.dtype).index_put((torch.arange(n).flip(0),), b)
    torch.empty_like(a).index_put((torch.arange(n).flip(0),), b)
    a.new_empty(n, 4).index_copy(0, torch.arange(n).flip(0), b)
    a.scatter(0, p[:, None].expand(-1, 4), b); a.scatter(1, j[:, :1], b); a.scatter(1, j, 2)
    torch.cond(m.any(), lambda x: x.sigmoid(), lambda x: x.expm1(), (a,))
    """),
]
# In these, torch's own kernels differ in the sign of a zero.
UNSIGNED = [
    *each("F.@(a)", "relu relu6 leaky_relu elu selu celu silu mish softplus softsign logsigmoid"),
    *each("F.@(a)", "hardtanh hardshrink softshrink glu"),
    *each("a.@(b)", "maximum minimum clamp_min clamp_max"),
    *each("a.@()", "max min argmax argmin any all count_nonzero frac"),
    *each("a.@(0)", "amax amin argmax argmin any all count_nonzero"),
    *each("a.@(-1, keepdim=True)", "amax amin argmax argmin any all"),
    *each("a.@", "max(0)[0] max(0)[1] min(1)[0] min(1)[1] aminmax(dim=1)[0] any((0,1)) all((0,1)) amax((0,1))"),
    *each("a.@", "sort(1)[0] sort(0,True)[0] topk(2)[0] topk(2,1,False)[0] argsort(dim=0,stable=True)"),
    *each("a.@", "argsort(dim=1,descending=True,stable=True) argsort(1) gather(0,a.argsort(0))"),
    *each("a.scatter_reduce(0, i[:, None].expand(-1, 4), b, @)", "'amax' 'amin' 'amax',include_self=False"),
    *cases("""
    a.clamp(-1, 2); a.clamp(min=0.5); a.clamp_min(0); a.clamp_max(1); a.clamp(2, 1); a.clamp(b, f); a.clamp(max=b)
    a.relu().clamp(max=6); F.leaky_relu(a, 0.2); F.elu(a, 0.5); F.softplus(a, 2, 5); F.threshold(a, 0.5, 2)
    F.prelu(a, a.new_full((4,), 0.25)); a.gather(1, a.topk(2)[1]); a.scatter_reduce(1, j, b, 'amin', include_self=False)
    F.max_pool1d(a[:, None], 2); F.max_pool2d(a.view(n, 1, 2, 2), 2, 1, 1); a.unfold(1, 2, 1)
    i.bincount(); i.bincount(minlength=3); a.repeat_interleave(j[:, 0], 0)
    j.unique(); torch.cat(i.unique(return_inverse=True, return_counts=True))
    a.logit(); a.logit(1e-3); torch.special.entr(a)
    a * n; a / n; a + (n - 3) // 2; a + (n - 3) % 2; a + -n; a * (1 / (n + 1)); a * n**2; a + torch.sym_max(n, 2)
    a + torch.sym_min(n, 2)
    a * (n + 1) ** -0.5; torch.zeros(i.max().item() + 1)
    """),
]
# These add rounded terms, so their values are of one scale, and they must agree up to the rounding of that.
ROUNDED = [
    *each("a.@()", "sum mean var std norm nansum trace sinc"),
    *each("a.@(0)", "sum mean var std cumsum softmax log_softmax logsumexp"),
    *each("a.@(-1)", "sum mean var std prod cumsum softmax log_softmax logsumexp"),
    *each("a.norm(@, 1)", "0 1 2 3 -1 math.inf -math.inf"),
    *each("F.@(a)", "gelu hardsigmoid hardswish tanhshrink normalize"),
    *each("F.@(a, b, reduction='none')", "mse_loss l1_loss smooth_l1_loss huber_loss"),
    *each("F.@(a, b)", "cosine_similarity pairwise_distance"),
    *each("a.@(b)", "logaddexp"),
    *each("a.scatter_reduce(1, j, b, '@')", "sum mean prod"),
    *each("a.scatter_reduce(1, j, b, '@', include_self=False)", "sum mean prod"),
    *cases("""
    w(5).add(3).prod() * a; a.clamp(-9, 9).sum(1, dtype=torch.float64)
    a.var(0, correction=0); torch.var_mean(a, 1)[0]; a.sum().sum()
    torch.std_mean(a, 1)[0]; a.sigmoid().log(); a.softmax(1).log(); F.gelu(a, approximate='tanh')
    a.addcmul(b, b, value=2); a.addcdiv(b, a); a.lerp(b, 0.3); a.lerp(b, b); torch.linspace(0, 1, 7)
    a.t() @ b; a @ b[0]; a[:, 0] @ b[:, 0]; a[:, None] @ b[:, :, None]; a[:, 0].outer(b[0]); a.addr(b[:, 0], b[0])
    F.linear(a, w(3, 4), w(3)); F.linear(a[:, None], w(3, 4), w(3)); a.addmm(b, w(4, 4), beta=0, alpha=2)
    a[:, None].baddbmm(b[:, None], w(4, 4).expand(n, 4, 4), beta=2); torch.einsum('ni,nj->nij', a, b)
    torch.linalg.cross(a[:, :3], b[:, :3]); torch.cdist(a[:, None], w(1, 3, 4)); torch.cdist(a[:, None], w(1, 30, 4))
    torch.cdist(a[:, None], w(1, 3, 4), 1); torch._weight_norm(w(3, 4), w(3, 1)) * a.sum()
    F.layer_norm(a, (4,)); F.layer_norm(a, (4,), w(4), w(4)); F.rms_norm(a, (4,)); F.group_norm(a, 1, w(4), w(4), 1)
    F.batch_norm(a, w(4), w(4).abs(), w(4), w(4)); F.instance_norm(a[:, None]); F.dropout(a, training=False)
    F.conv1d(a[:, None], w(2, 1, 3), w(2), padding=1); F.conv2d(a.view(n, 1, 2, 2), w(2, 1, 2, 2), stride=2, padding=1)
    F.scaled_dot_product_attention(*[a.view(n, 1, 2, 2)] * 3, attn_mask=m.view(n, 1, 2, 2))
    torch.gru_cell(a, b, w(12, 4), w(12, 4)); torch.lstm_cell(a, (a, b), w(16, 4), w(16, 4))[0]
    torch.gru(a.view(n, 2, 2), b[None, :, :2], [w(6, 2) / 8] * 2, False, 1, 0, False, False, True)[0]
    torch.lstm(a.view(n, 2, 2), [b[None, :, :2]] * 2, [w(8, 2) / 8] * 2, False, 1, 0, False, False, True)[0]
    a.scatter_add(0, i[:, None].expand(-1, 4), b); a.index_add(0, i, b, alpha=2); a.index_add(1, j[0], b)
    a.index_put((-1 - i,), b, True); F.avg_pool1d(a[:, None], 3, 1, 1); F.adaptive_avg_pool1d(a[:, None], 1)
    F.avg_pool2d(a.view(n, 1, 2, 2), 2, 1, 1, count_include_pad=False)
    """),
]
CASES = [*EXACT, *UNSIGNED, *ROUNDED]


def put(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def evaluate(expression, data):
    def w(*shape):
        return (torch.arange(math.prod(shape)) * 5 % 7 - 2).view(shape).to(data["a"].dtype)

    names = {"torch": torch, "F": F, "math": math, "put": put, "w": w, "n": data["a"].size(0)}
    return eval(expression, {**names, **{key: data[key] for key in "abfmipj"}})


def stock(expression, data):
    """With gaps between the entries, torch takes its scalar kernels. Some vector kernels give NaN on extremes."""
    spaced = {key: torch.stack([data[key]] * 2, -1)[..., 0] for key in "ab"}
    return evaluate(expression, {**data.to_dict(), **spaced})


def hard_values(dtype, is_rounded):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        sizes = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 8, 20, math.inf]
        extremes = [info.tiny, 1e-20, 1e-9, 1e-4, 0.999, 1.001, 17, 50, 100, 1000, 8192, 2**24 + 2, 1e20, info.max / 2]
        values = torch.tensor(sizes + extremes * (not is_rounded), dtype=torch.float64)
        return torch.cat([values, -values, torch.tensor([math.nan])]).to(dtype)
    info = torch.iinfo(dtype)
    sizes = [0, 1, 2, 3, 7, 8, 100, 2**24 + 1, 2**31, 2**32 - 1, 2**32 + 1, 2**53 + 1, info.max]
    return torch.tensor([x for size in sizes for x in {size, -size} if info.min < x <= info.max or not x], dtype=dtype)


def rows(a, b):
    count = len(a)
    floats = hard_values(torch.float32, False)
    indices = {"i": torch.randint(max(count, 1), (count,)), "p": torch.randperm(count), "j": torch.randint(4, a.shape)}
    f, m = floats[torch.randint(len(floats), a.shape)], torch.rand(a.shape) < 0.5
    return Data(a=a, b=b, f=f, m=m, **indices, num_nodes=count)


def drawn(values, count):
    return rows(*values[torch.randint(len(values), (2, count, 4))])


def hard_inputs(dtype, is_rounded):
    """Every pair of hard values, then short and long columns of them: all, the finite, the nonzero, and each alone."""
    values = hard_values(dtype, is_rounded)
    pairs = torch.cartesian_prod(values, values).repeat(4, 1)
    yield rows(*pairs[torch.randperm(len(pairs))].t().reshape(2, -1, 4))
    for chosen in (values, values[values.isfinite()], values[values != 0]):
        yield from (drawn(chosen, count) for count in (0, 1, 1, 2, 2, 3, 3, 10, 30, 70))
    yield from (drawn(value[None], 2) for value in values)


def difference(expression, found, expected, data):
    """How the file's result differs from torch's, if it does."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"{found.dtype}{list(found.shape)} for {expected.dtype}{list(expected.shape)}"
    wrong = found != expected
    if expected.is_floating_point():
        info = torch.finfo(expected.dtype)
        relative = info.eps * (4 if expected.dtype == torch.float16 else 16)
        absolute = relative * 20 * max(len(data.a), 20) ** 0.5 if expression in ROUNDED else info.tiny
        wrong = ~torch.isclose(found, expected, relative, absolute, equal_nan=True)
        if expression in EXACT:
            wrong |= (expected == 0) & (found.signbit() != expected.signbit())
    if not wrong.any():
        return None
    at = f" at {data.a[wrong][0].item()}, {data.b[wrong][0].item()}" if wrong.shape == data.a.shape else ""
    return f"{found[wrong][0].item()} for {expected[wrong][0].item()}{at}, in {len(data.a)} rows"


def accepted(expression, data):
    """torch's result, or None if it raises."""
    with contextlib.suppress(RuntimeError, IndexError, TypeError, ValueError):
        return stock(expression, data)


def harmless(dtype):
    values = torch.tensor([1, 2.5, 3]).to(dtype)  # Of whole numbers alone, sinc gives nothing but rounding.
    return [drawn(values, count).update({"f": torch.rand(count, 4) + 1}) for count in (3, 5)]


def export(expressions, dtype, path):
    model = Net(lambda _, batch: [evaluate(expression, batch) for expression in expressions])
    padlight.export(model, harmless(dtype), path, levels=dict.fromkeys("abfmipj", "node"), overwrite=True)


def parts_of(path):
    """A model for each output of a file, since an error in one would end the run of all."""
    import onnx

    whole = onnx.load(path)
    extractor, inputs = onnx.utils.Extractor(whole), [each.name for each in whole.graph.input]
    for output in whole.graph.output:
        part = extractor.extract_model(inputs, [output.name])
        part.graph.initializer.extend(each for each in whole.graph.initializer if each.name == output.name)
        yield part.SerializeToString()


def inputs_of(session, data):
    given = {**data.to_dict(), "batch": torch.zeros_like(data.i)}
    return {each.name: given[each.name].numpy() for each in session.get_inputs()}


def first_difference(expression, part, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(part, options)
    for data in inputs:
        expected = accepted(expression, data)
        if expected is not None:
            (found,) = session.run(None, inputs_of(session, data))
            problem = difference(expression, torch.as_tensor(found), expected, data)
            if problem:
                return problem
    return None
