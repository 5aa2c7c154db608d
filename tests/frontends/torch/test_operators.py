"""Each of torch's operators that we translate, against eager mode. One graph holds many, since tracing is slow."""

import pytest
import torch

from tests.frontends.torch.support import assert_translated, compiled, normal, whole

pytestmark = pytest.mark.further
F = torch.nn.functional
INF, NAN = float("inf"), float("nan")


def test_functions_of_one_operand():
    names = "abs ceil cos erf exp exp2 expm1 floor log log10 log1p log2 neg reciprocal round rsqrt sigmoid sin sqrt"

    def function(x, special):
        tests = [f(special) for f in (torch.isnan, torch.isinf, torch.isfinite, torch.nan_to_num, torch.logical_not)]
        return [getattr(torch, name)(x) for name in (*names.split(), "tanh", "trunc", "sign")], tests, x**3, 2**x

    assert_translated(function, normal(3, 7) * 3, torch.tensor([0, -INF, INF, NAN, 1.5]))


def test_activations_and_their_gradients():
    names = "relu relu6 gelu silu mish elu selu leaky_relu hardtanh hardsigmoid hardswish softplus logsigmoid glu tanh"

    def function(x, slopes):
        others = F.gelu(x, approximate="tanh"), F.prelu(x, slopes), x.sigmoid(), x.clamp(-1, 0.5), x.abs() ** 1.5
        return *(getattr(F, name)(x) for name in names.split()), *others

    assert_translated(function, normal(2, 3, 6) * 3, normal(3), gradients=True)


def test_roots_and_comparisons_at_the_edges():
    def function(x, i):
        return x**0.5, x**-0.5, x.rsqrt(), x**-1, x**0, x.clamp(1, 0), x.max(0), x < 1e300, i > 2**40, i * 2**31

    assert_translated(function, torch.tensor([0, -0.0, -2, INF, -INF, NAN]), torch.tensor([-5, 2**30, 7]).int())


@pytest.mark.parametrize("is_norm_first", [False, True])
@torch.no_grad()
def test_the_fused_operators_of_torchs_own_transformer(is_norm_first):
    torch.manual_seed(0)
    settings = {"activation": "gelu" if is_norm_first else "relu", "norm_first": is_norm_first}
    layer = torch.nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **settings).eval()

    def function(x, padding, future):
        masks = {"src_mask": future} if is_norm_first else {"src_key_padding_mask": padding}
        return layer(x, **masks), layer.self_attn(x, x, x, padding, need_weights=is_norm_first)

    padding, future = torch.arange(5) > torch.tensor([[4], [2]]), torch.ones(5, 5).triu(1).bool()
    assert_translated(function, normal(2, 5, 8), padding, future)


def test_type_promotion():
    def function(f, h, i, u, b, scalar):
        sums = f + i, h + f, h * 0.1, h + scalar, i * 0.5, i / 3, u + i, b + b, b * 2, b + 1.5, 1 - u, u * u, -u, ~u
        tests = h == 0.1, i > 0.5, u < i, f >= scalar, b & (i > 0), b ^ True, ~b, torch.logical_or(f, i)
        others = torch.add(f, i, alpha=2), torch.where(b, h, 0), torch.where(b, i, f), torch.maximum(u, i), i.sqrt()
        return sums, tests, others, u.sum(), b.sum(), b.cumsum(0), h.sum(dtype=torch.float32), u.clamp(min=0.5)

    h = torch.tensor([0.1, -2, 3.5, 0], dtype=torch.bfloat16)
    i, u = torch.tensor([-7, 0, 1, 300], dtype=torch.int32), torch.tensor([0, 17, 200, 255], dtype=torch.uint8)
    assert_translated(function, normal(4), h, i, u, i > 0, torch.tensor(0.25, dtype=torch.float64))


def test_casts_truncate_and_wrap_and_divisions_round_as_in_torch():
    def function(f, i, d):
        casts = f.long(), f.int(), f.bool(), f.half(), f.double(), i.byte(), i.char(), i.int(), i.bool(), i.float()
        divisions = [(x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")) for x, y in ((i, d), (f, 0.75))]
        return casts, divisions, i & 6, i | d, d**2, i.masked_fill(d > 0, 2.7), torch.full_like(i, -1.9)

    f, i = torch.tensor([-2.7, -0.5, 0, 0.5, 1.5, 99.9]), torch.tensor([-129, -7, 0, 7, 256, (1 << 40) + 3])
    assert_translated(function, f, i, torch.tensor([2, 2, -3, -2, 5, 7]))


def test_new_tensors():
    def function(x):
        ranges = torch.arange(5), torch.arange(2, 11, 3), torch.arange(1, -1, -0.3), torch.arange(4, dtype=torch.half)
        filled = torch.zeros(2, 3), torch.ones_like(x.t()), x.new_full((2,), 7), torch.eye(3, 4), x.new_zeros(0, 2)
        return ranges, filled, x.tril(), x.triu(1), x + torch.tensor([1.0, 2, 3, 4])

    assert_translated(function, normal(3, 4))


def test_reductions_and_their_gradients():
    def function(x):
        sums = x.sum(), x.sum((0, 2), keepdim=True), x.mean(-1), x.amax(1), x.min(), x.cumsum(1), x.logsumexp(0)
        moments = x.var(1), x.std((0, 1), correction=0), *torch.var_mean(x, 2, keepdim=True), F.normalize(x, dim=-1)
        best = *x.max(1), x.argmin(), x.argmax(0, keepdim=True), (x > 1).any(1), (x > -3).all(), x.detach().prod(1)
        return sums, moments, best, x.softmax(1), x.log_softmax(-1)

    assert_translated(function, normal(3, 4, 5), gradients=True)


def _movement(x):
    y, n = x * 2, x.shape[1]
    slices = y[:, 1:-1], y[..., ::2], y[-1], y[:, -100:100], y[:, 2:1], y[:, n // 2 :], y[:, -2:], *y.split(2, -1)
    shapes = y.permute(2, 0, 1).flatten(1), y[:1].squeeze(0).t(), y[:, None].expand(-1, 3, -1, -1), *y.unbind(0)
    joined = torch.cat([y, x.new_zeros(0), x], 1), torch.stack([x, y], -1), y.repeat(2, 1, 2, 1), y.flip(0, 2)
    padded = F.pad(y, (1, 2, 0, -1), value=3), y.roll((1, -7), (1, 2)), y.roll(3)
    written = y.clone()
    written[:, 1::2] = 5
    written[0] += x[1]
    return [item + 1 for item in (*slices, *shapes, *joined, *padded, written)]


def test_movement_and_its_gradients():
    assert_translated(_movement, normal(2, 6, 5), gradients=True)


def test_movement_with_run_time_sizes():
    ours = compiled(_movement, fullgraph=True)
    first = normal(2, 6, 5)
    programs = set()
    for x in first, normal(2, 9, 5), normal(2, 12, 5):
        programs |= assert_translated(_movement, x, ours=ours).programs.keys()
    assert len(programs) == 2  # one for the first size, and one for any


def test_indexing_and_its_gradients():
    def function(x, rows, columns, table):
        picks = x[rows], x[:, columns - 4], x[rows[:, None], columns], x[rows, :, rows], x.index_select(1, columns)
        places = columns.expand(3, 2, 3)
        scattered = x.scatter(1, places[:, :1], 2.5), x.scatter_add(1, places, x[:, :2, :3]), x.gather(1, places)
        padded = F.pad(x, (2, 1), mode="reflect"), F.pad(x, (2, 1), mode="replicate")
        return picks, scattered, padded, F.embedding(rows, table), F.one_hot(columns, 4)

    assert_translated(
        function, normal(3, 4, 5), torch.tensor([2, 0]), torch.tensor([3, 0, 3]), normal(3, 6), gradients=True
    )


def _by_position(x, places, grid):
    image = x[None]
    sorted_ = *x.sort(1, descending=True), *x.topk(2), *x.median(0), *x.cummax(2)
    written = x.index_add(1, places, x[:, :3], alpha=2), x.index_put((places,), x[:3], accumulate=True)
    written += x.index_copy(2, places[:2], x[..., :2]), x.masked_scatter(x > 0, x * 2)
    reduced = [x.scatter_reduce(2, places.expand(2, 2, 3), x[2:, 3:, 4:], kind) for kind in ("mean", "amax")]
    reduced.append(x.scatter_reduce(0, places[:, None, None].expand(3, 5, 7), x[:3], "amin", include_self=False))
    bags = [F.embedding_bag(places, x[0], places[1:] // 2, mode=mode) for mode in ("sum", "mean", "max")]
    windows = x.unfold(1, 3, 2) * 2, F.adaptive_avg_pool2d(x, (2, 3)), F.pad(x, (2, 1), "reflect")
    resized = [F.interpolate(image, (7, 9), mode=mode) for mode in ("nearest", "bilinear", "bicubic")]
    sampled = [F.grid_sample(image, grid, padding_mode=mode, align_corners=True) for mode in ("zeros", "reflection")]
    return sorted_, written, reduced, bags, windows, resized, sampled


def test_sorting_scattering_and_sampling_with_gradients_and_run_time_sizes():
    inputs = normal(4, 5, 7), torch.tensor([3, 0, 3]), normal(1, 3, 6, 2).round(decimals=1) * 1.01
    assert_translated(_by_position, *inputs, ours=compiled(_by_position, dynamic=True), gradients=True)


def test_bags_of_any_number_from_a_table_of_any_length():
    def function(table, indices, offsets):
        return F.embedding_bag(indices, table, offsets, mode="mean")

    ours = compiled(function)
    for rows, offsets in (10, [0, 3]), (12, [0, 3, 5]), (20, [0, 1, 1, 8]):
        assert_translated(function, normal(rows, 128), whole(0, rows, 8), torch.tensor(offsets), ours=ours)


def test_special_functions_are_accurate_over_their_range():
    wide = torch.logspace(-30, 30, 999)
    x, unit = (
        torch.cat([wide, -wide, torch.linspace(-9, 9, 4001)]),
        torch.cat([1 - wide, wide, torch.linspace(-1, 1, 4001)]),
    )
    pairs = [(torch.lgamma, x), (torch.digamma, x), (torch.erfc, x), (torch.erfinv, unit)]
    results = compiled(lambda: [function(given) for function, given in pairs])()
    for got, (function, given) in zip(results, pairs):
        torch.testing.assert_close(got, function(given.double()).float(), rtol=4 * 2**-23, atol=1e-37, equal_nan=True)


def test_embeddings_and_losses_with_gradients():
    def function(table, ids, target, weights):
        x = F.embedding(ids, table, padding_idx=1)
        rows, others = x.flatten(0, 1), x.roll(1, 0).detach()
        entropies = [F.cross_entropy(rows, target.flatten(), reduction=r, ignore_index=2) for r in ("mean", "none")]
        weighted = F.cross_entropy(x.transpose(1, 2), target, weights.float(), label_smoothing=0.1)
        logistic = F.binary_cross_entropy_with_logits(x, others.sigmoid())
        return entropies, weighted, logistic, F.mse_loss(x, others), F.smooth_l1_loss(x, others)

    inputs = normal(7, 4), whole(0, 7, 3, 5), whole(0, 4, 3, 5), whole(1, 4, 4)
    assert_translated(function, *inputs, gradients=True)


def test_products_and_attention_with_gradients():
    def function(q, k, w, bias, mask):
        a = q[0, 0]
        products = F.linear(q, w, bias), torch.addmm(bias, a, w.t(), beta=0.5, alpha=2), q @ k.mT, a @ w[0], a[0] @ a[1]
        attend = F.scaled_dot_product_attention
        shared = attend(q, k[:, :1], k[:, :1], is_causal=True, enable_gqa=True)
        return products, shared, attend(q, k, k, attn_mask=mask, scale=0.3)

    inputs = normal(2, 2, 5, 8), normal(2, 2, 7, 8), normal(3, 8), normal(3), normal(5, 7) > -0.5
    assert_translated(function, *inputs, gradients=True)


def test_norms_with_gradients():
    def function(x, scale, shift):
        given = F.batch_norm(x, shift.detach(), scale.detach().abs(), scale, shift)
        layers = F.layer_norm(x, (4,), scale, shift), F.layer_norm(x, (3, 4)), F.rms_norm(x, (4,), scale)
        return (
            given,
            layers,
            F.group_norm(x, 2, scale, shift),
            F.instance_norm(x),
            F.batch_norm(x, None, None, training=True),
        )

    assert_translated(function, normal(2, 4, 3, 4) + 1, normal(4), normal(4, seed=1), gradients=True)


def test_windows_with_gradients():
    def function(x, w, bias):
        convolutions = (
            F.conv2d(x, w, bias, stride=2, padding=(1, 2), dilation=(1, 2), groups=2),
            F.conv_transpose2d(x, w, None, stride=2, padding=1, output_padding=1),
            F.conv1d(x[:, :2, 0], w[:, :, 0], padding="same"),
        )
        maxima = *F.max_pool2d(x, (3, 2), 2, 1, (1, 2), True, True), F.max_pool2d(x[0], 2), F.max_pool1d(x[0], 3)
        averages = (
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.avg_pool3d(x, 2),
            F.adaptive_avg_pool2d(x, (2, 3)),
        )
        return convolutions, maxima, averages, F.adaptive_avg_pool2d(x, 1), F.pixel_shuffle(x, 2)

    assert_translated(function, normal(2, 4, 8, 6), normal(4, 2, 3, 3), normal(4), gradients=True)


def test_interpolation_and_channels_last():
    def function(x, w):
        y = F.conv2d(x, w, padding=1)
        resized = [F.interpolate(y, (7, 9), mode=mode) for mode in ("nearest", "bilinear")]
        return y, resized, F.channel_shuffle(y.contiguous(), 2), F.adaptive_max_pool2d(y, 2), y.relu().contiguous()

    assert_translated(function, normal(2, 3, 4, 6).contiguous(memory_format=torch.channels_last), normal(4, 3, 3, 3))
