"""Expressions that between them use each operator that we translate, and operands full of special values."""

import functools
import itertools
import math
import zlib

import torch

INF, NAN = math.inf, math.nan
TYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "s64": torch.int64,
    "s32": torch.int32,
    "s8": torch.int8,
    "u8": torch.uint8,
    "boolean": torch.bool,
}
GLOBALS = {"torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten, "inf": INF, "nan": NAN}


def grid(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        values = [0, 1, 2, 3, 7, 64, 100, 257, 2**24 + 1, 2**53 + 1, high - 1, high]
        return torch.tensor([n for n in (*values, *(-n for n in values[1:]), low) if low <= n <= high], dtype=dtype)
    facts = torch.finfo(dtype)
    values = [0, facts.tiny, 0.1, 0.2, 0.5, 1, 2, 2.5, 3, 20, 100, 1000, 8192, min(1e20, facts.max / 3), facts.max, INF]
    return torch.tensor([*values, *(-float(x) for x in values), NAN], dtype=dtype)


@functools.cache
def operands(dtype, seed):
    """`v` is the grid, and `a` and `b` are its pairs. The arrays have many ties, and a few NaNs and infinities."""
    generator, v = torch.Generator().manual_seed(zlib.crc32(seed.encode())), grid(dtype)
    a, b = torch.cartesian_prod(v, v).t().contiguous()

    def whole(high, *shape):
        return torch.randint(high, shape, generator=generator)

    def drawn(values):
        return values[whole(len(values), len(a))]

    def plain(*shape):
        return ((whole(9, *shape) - 4) / 2).to(dtype) if dtype.is_floating_point else v[whole(len(v), *shape)]

    def spoiled(*shape, count):
        x = plain(*shape)
        for value in (NAN, INF, -INF, -0.0) if dtype.is_floating_point else ():
            x.view(-1)[whole(x.numel(), count)] = value
        return x

    # No wider type says what is right where a step of eager mode's overflows f64.
    tame = v.where(v.isinf(), v.clamp(-1e100, 1e100)) if dtype is torch.float64 else v
    rows, image = spoiled(24, 6, count=4), spoiled(2, 4, 6, 4, count=1)
    if dtype.is_floating_point:
        rows[0], rows[1], rows[2], rows[3, 1::2], rows[4, ::2] = -INF, INF, 0, NAN, INF
        image[0, 0, :2, :3], image[0, 0, 3:] = NAN, -INF
    # Eager mode raises an error for an integer divided by 0, and the processor one for the least divided by -1.
    is_divisor = (b != 0) & ((a != v[-1]) | (b != -1)) | dtype.is_floating_point
    return {
        "v": v,
        "a": a,
        "b": b,
        "c": drawn(v),
        "divisor": torch.where(is_divisor, b, v[1]),
        **{name: drawn(grid(other)) for name, other in TYPES.items()},
        "real": torch.tensor(0.3, dtype=torch.float64),
        "whole": torch.tensor(259),
        "empty": plain(0, 6),
        "rows": rows,
        "others": spoiled(24, 6, count=2),
        "matrix": plain(6, 6),
        "row": plain(6),
        "image": image,
        "filters": plain(4, 2, 3, 3),
        "channels": plain(4),
        "scalar": plain(),
        "chances": (whole(5, 24, 6) / 4).to(dtype),
        "labels": whole(6, 24),
        "places": whole(6, 24, 6),
        "heads": plain(1, 2, 6, 8),
        "tame": tame,
        "extremes": drawn(tame)[: len(a) // 2 * 2].view(-1, 2),
    }


def _spelled(text, **choices):
    """An expression for each item, and for each choice of what it has in braces."""
    items = [item.strip() for line in text.splitlines() for item in line.split(";") if item.strip()]
    for item in items:
        names = [name for name in choices if f"{{{name}}}" in item]
        for values in itertools.product(*(choices[name].split() for name in names)):
            yield item.format(**dict(zip(names, values)))


# These give eager mode's very bits, down to the sign of a zero.
EXACT = [
    *_spelled(
        """
        torch.{unary}(v); v.nan_to_num(1, 2); v.to(torch.{type}); v * 1; v.clone()
        torch.{binary}(a, b); a {operator} {other}; v {operator} {number}; v - 0.3; v == 0.1
        a - real; torch.{arithmetic}({first}, v)
        a // divisor; a % divisor; a.fmod(divisor); a.div(divisor, rounding_mode="trunc")
        v // {number}; v % {number}; v.fmod({number}); v.div({number}, rounding_mode="trunc")
        torch.{division}({first}, divisor); v // real.to(v.dtype).expand(len(v))
        a & b; a | b; a ^ b; v & 259; v | True; v ^ -3; ~v; torch.rsub(v, 0.3)
        torch.where(boolean, a, {other}); torch.where(boolean, a, 0.3); a.masked_fill(boolean, {fill})
        a.masked_fill(boolean, real); torch.full_like(v, {fill}); v.new_full((2,), 3); v.clone().fill_(real)
        v.clone().copy_(real); v.clone().zero_(); v.new_zeros(2); v.new_ones(2); torch.ones_like(v); torch.zeros_like(v)
        a.clamp(b, c); a.clamp_min(b); a.clamp_max(real); v.clamp({fill}, 3); v.clamp(max=2.5); v.clamp_min(nan)
        F.hardtanh(v, 0.5, 2.5); F.relu6(v); F.threshold(v, {fill}, 7); F.hardshrink(v, 0.2); F.leaky_relu(v, {slope})
        F.prelu(a[None], b); torch.arange(3, 300, 7, dtype=v.dtype); torch.eye(3, 4, dtype=v.dtype)
        torch.zeros(2, dtype=v.dtype); torch.ones(2, dtype=v.dtype); torch.full((2,), 0.3, dtype=v.dtype)
        rows.tril(-2); rows.triu(1); rows.argmax(1); rows.argmin(0); rows.argmax(); rows.count_nonzero(1)
        rows.any(1); rows.all(1); rows.any(); rows.all((0, 1), keepdim=True)
        rows.t().flatten(); rows[1:-2:3, -4:].clone(); rows[-1].expand(2, 6).clone(); rows[None].squeeze().flip(0, 1)
        image.permute(3, 0, 2, 1).transpose(0, -1).contiguous(); torch.stack(rows.unbind(1)[:2], -1)
        torch.cat(rows.split(4, 1)[::-1], 1); torch.cat([a, *{other}.reshape(-1).split([1, {other}.numel() - 1])])
        torch.cat([empty, rows]); rows.repeat(2, 1, 2); rows.roll((-7, 2), (0, 1)); rows.roll(5)
        rows.slice_scatter(others[:, :2], 1, 1, 5, 2); rows.select_scatter(row, 0, -2)
        F.pad(rows, (2, -1, 0, 1), value={fill}); F.pad(image, (3, -1, 1, 2), "{padding}")
        F.pad(rows, (1, 2), "{padding}"); F.interpolate(image, scale_factor=2.1); F.one_hot(labels, 7)
        F.pad(image, (1, 0, 0, 2, 1, 1), "{padding}"); F.channel_shuffle(image, 2)
        F.pixel_shuffle(image, 2); F.pixel_unshuffle(image, 2); F.interpolate(image, (7, 9))
        F.embedding(labels, rows, padding_idx=1); rows.index_select(1, labels); rows.gather(1, places)
        rows[labels - 3]; rows[labels, labels - 6]; rows.scatter(1, labels[:, None], others)
        rows.scatter(1, places, {fill})
        F.max_pool2d(image, 3, 2, 1, return_indices=True); F.max_pool2d(image[0], 2, 1, 1, (2, 1), True, True)
        F.max_pool3d(image, 2, return_indices=True); F.max_pool1d(rows, 3, return_indices=True)
        F.adaptive_max_pool2d(image, 2, True); F.adaptive_max_pool3d(image, 2, True)
        a.copysign(b); a.nextafter(b); a.heaviside(b); a.fmax(b) + 0; a.fmin(b) + 0
        a << b; a >> b; a.bitwise_left_shift(3); a.bitwise_right_shift(b); v.frexp(); v.signbit(); v.angle(); v.frac()
        rows.sort(stable=True, dim=0); rows.sort(1, True); rows.detach().topk(3)[0] + 0
        rows.detach().kthvalue(2)[0] + 0
        rows.median(1); rows.nanmedian(0); rows.median() + 0; rows.cummax(1); rows.cummin(0)
        torch.searchsorted(row.sort().values, v); torch.bucketize(v, row.sort().values, right=True); torch.isin(a, row)
        rows.index_put((labels - 3, labels.flip(0)), others[:, 0]); rows.index_put((places > 2,), scalar.detach())
        rows.index_copy(0, labels[:1], others[:1]); rows.index_fill(1, labels - 6, {fill}); rows.take(places - 3)
        rows.put(labels, others[:, 0]); rows.masked_scatter(places > 2, others); F.max_unpool1d(rows, places, 1)
        rows.scatter_reduce(1, places, others, "amax", include_self=False) + 0
        rows.index_reduce(0, labels, others, "amin") + 0
        rows.unfold(0, 5, 3).clone(); rows.diagonal(-2).clone(); matrix.diagonal_scatter(row[1:], 1); rows.diag_embed()
        torch.t_copy(torch.alias_copy(torch.transpose_copy(torch.permute_copy(rows, (1, 0)), 0, 1)))
        torch.unbind_copy(torch.squeeze_copy(torch.expand_copy(torch.unsqueeze_copy(row, 0), (1, 2, 6))))
        torch.split_with_sizes_copy(torch.diagonal_copy(torch.unfold_copy(torch.view_copy(rows, [-1]), 0, 4, 2)), [4])
        F.max_unpool3d(*F.max_pool3d(image, 2, return_indices=True), 2); torch._chunk_cat([rows, row], 0, 2)
        rows.narrow_copy(1, 1, 4)
        aten._unsafe_masked_index(row, labels > 2, [labels], 0); rows.new_empty(24, 6).copy_(others)
        aten._unsafe_masked_index_put_accumulate(row, labels[:1] > 2, [labels[:1]], scalar)
        F.unfold(image, 2, padding=1); rows.rot90(); torch.block_diag(rows, row)
        """,
        unary="abs neg sign sgn ceil floor round trunc relu isnan isinf isposinf isneginf isfinite logical_not",
        binary="add sub mul div maximum minimum eq ne lt le gt ge logical_and logical_or logical_xor",
        arithmetic="sub mul div",
        division="floor_divide remainder",
        type=" ".join(str(dtype).removeprefix("torch.") for dtype in TYPES.values()),
        operator="+ * / <",
        other=" ".join([*TYPES, "real", "whole"]),
        number="0.3 -3 259 True 1e10",
        first="0.3 259 real",
        fill="0.1 -2.7 100 -inf",
        slope="0.0 0.3 -2",
        padding="reflect replicate",
    )
]

# These are within a few roundings, and have their NaNs and infinities in the same places.
NEAR = [
    *_spelled(
        """
        torch.{function}(v); F.{activation}(tame); F.gelu(tame, approximate="tanh"); v.logit(0.2); F.softplus(v, -2, 5)
        F.elu(v, 0.3); F.celu(v, 0.3); F.softshrink(v, 0.2); v ** {exponent}; {base} ** v; a**b; a.xlogy(b)
        rows.add(others, alpha={alpha}); rows.sub(7, alpha={alpha}); torch.rsub(rows, others, alpha=2)
        rows.addcmul(others, row, value=3); rows.addcdiv(others, row, value=0.3); rows.lerp(others, {alpha})
        rows.lerp(others, chances); F.glu(rows)
        rows.{reduction}(1); rows.{reduction}(0); row.{reduction}(); scalar.{reduction}()
        empty.sum(0); empty.mean(0); empty.prod(0)
        rows.max(1); rows.min(0, keepdim=True); rows.aminmax(dim=1); rows.cumsum(1); rows.logsumexp(1)
        chances.sum(0, dtype=torch.{type}); rows.cumsum(0, dtype=torch.int8); chances.mean(1, dtype=torch.float64)
        torch.var_mean(matrix, 1, correction=0, keepdim=True); rows.var(1, correction=7); extremes.std(1)
        torch.linalg.vector_norm(rows, {order}, 1); F.normalize(rows); torch._weight_norm(matrix, row[:, None], 0)
        rows.softmax(1); rows.log_softmax(1); rows.softmax(0, torch.float32); aten._safe_softmax(rows, 1)
        extremes.softmax(1); extremes.log_softmax(1); rows.scatter_add(1, places, others)
        rows @ matrix; rows @ row; rows[5] @ row; image @ image.mT; empty.t() @ empty; F.linear(rows, matrix, row)
        torch.addmm(others, rows, matrix, beta={beta}, alpha={alpha})
        torch.addmv(others[:, 0], rows, row, beta={beta})
        torch.baddbmm(others[None], rows[None], matrix[None], beta={beta})
        torch.addr(rows, others[:, 0], row, beta={beta})
        F.scaled_dot_product_attention(heads, heads, heads, is_causal=True, scale=0.3)
        F.conv2d(image, filters, channels, padding=1, groups=2); F.conv_transpose2d(image, filters, None, 2)
        F.avg_pool2d(image, 3, 2, 1, True, {truth}); F.avg_pool3d(image, 2); F.adaptive_avg_pool2d(image, 2)
        F.adaptive_avg_pool3d(image, 2); F.interpolate(image * 1.0, (7, 9), mode="bilinear")
        F.layer_norm(rows, (6,), row, row); F.rms_norm(rows, (6,), row); F.group_norm(image, 2, channels, channels)
        F.instance_norm(image); F.batch_norm(image, None, None, channels, training=True)
        F.batch_norm(image, channels.detach().clone(), channels.detach().abs(), channels, training={truth})
        F.{loss}(rows, others, reduction="{total}"); F.smooth_l1_loss(rows, others, reduction="none", beta=0.0)
        F.binary_cross_entropy(chances, chances.flip(0), reduction="none")
        F.binary_cross_entropy_with_logits(rows, chances, reduction="none", pos_weight=row.detach())
        F.cross_entropy(rows, labels, reduction="none", ignore_index=2); F.nll_loss(rows, labels, row.detach().abs())
        a.atan2(b); a.hypot(b); a.logaddexp(b); a.logaddexp2(b); v.ldexp(whole - 250); v.ldexp(real)
        tame.round(decimals=1); tame.sinc(); torch.special.xlog1py(a, b); torch.special.entr(v)
        (chances + 1).mvlgamma(2)
        rows.cumprod(1); rows.nansum(1); torch.std_mean(matrix, 1, correction=0.5); row.vdot(row); matrix.trace()
        rows.index_add(0, labels, others, alpha=2); rows.index_put((labels,), others, True)
        rows.index_put((places > 2,), scalar.detach(), True)
        rows.scatter_reduce(1, places, others, "{combination}")
        rows.index_reduce(0, labels, others, "mean", include_self=False)
        torch.linspace(-1, 7, 9, dtype=(v * 1.0).dtype); torch.logspace(0, 2, 5); rows.dist(others)
        matrix.renorm(2, 0, 1)
        rows[:, :3].cross(others[:, 3:], 1); F.soft_margin_loss(rows, chances.detach()); F.fold(rows[:4], (3, 4), 2)
        F.embedding_bag(labels, rows, torch.tensor([0, 2, 2, 9]), mode="{pooling}", padding_idx=1)
        F.embedding_bag(places, matrix, mode="sum", per_sample_weights=chances)
        F.embedding(labels, matrix * 1, max_norm=1)
        F.grid_sample(image, chances.detach().view(2, 6, 6, 2) * 3 - 1.5, "{sampling}", "{border}", True)
        F.grid_sample(matrix.view(1, 1, 3, 2, 6), chances.view(1, 4, 4, 3, 3) - 0.4, align_corners=False)
        F.embedding_bag(places, matrix.detach()); aten.norm(rows, 2, [1])
        F.adaptive_avg_pool2d(image, (4, 3)); F.affine_grid(row.view(1, 2, 3), (1, 1, 3, 4), False)
        F.nll_loss(image, places.flatten()[:48].view(2, 6, 4) % 4, reduction="none")
        """,
        function="""exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal erf sigmoid logit
            sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erfc erfinv lgamma digamma deg2rad rad2deg""",
        combination="sum prod mean",
        pooling="sum mean max",
        sampling="bilinear bicubic",
        border="zeros border",
        activation="gelu silu mish elu selu softplus hardsigmoid hardswish logsigmoid",
        exponent="0 1 2 3 100 -1 -2 0.5 -0.5 0.3 2.5 inf",
        base="2 0.3 (-3) 0",
        alpha="1 3 0.3",
        beta="0 2",
        reduction="sum mean prod amax amin max min var std",
        type="float64 float16 int32 bool",
        order="2 1 0 3 inf -inf",
        truth="True False",
        loss="mse_loss l1_loss smooth_l1_loss huber_loss",
        total="none mean",
    )
]
