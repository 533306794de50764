"""Plain forms of the kernels that CUDA has and a CPU has not, for the simulated accelerator, with CUDA's demands."""

import itertools

import torch

aten = torch.ops.aten
HALF = (torch.bfloat16, torch.float16)


def _attend(query, key, value, seen, scale, dropout, seed):
    """[..., heads, tokens, size], in fp32. The same seed gives the backward pass the same dropout."""
    key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5)
    if seen is not None:
        scores = scores.masked_fill(~seen, -torch.inf) if seen.dtype == torch.bool else scores + seen
    weights = torch._safe_softmax(scores, -1)
    if dropout:
        kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed))) >= dropout
        weights = weights * kept / (1 - dropout)
    return (weights @ value.float()).to(query.dtype)


def _draw_seed(dropout):
    return torch.randint(2**62, ()) if dropout else torch.tensor(0)


def _gradients(function, inputs, upstream):
    """A kernel runs below autograd, which has to be let back in."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in inputs]
        return torch.autograd.grad(function(*leaves), leaves, upstream)


def _examples(query, key, value, offsets, longest, dropout, causal, seed, options):
    """Each example's tokens, its masked scores [heads, queries, keys], its dropout's factors and its states in fp32."""
    assert query.dtype in HALF and query.dtype == key.dtype == value.dtype, "FlashAttention takes fp16 and bf16 only"
    assert offsets.dtype == torch.int32 and offsets.is_contiguous() and offsets[-1] == len(query)
    assert all(each.stride(-1) == 1 and each.ndim == 3 for each in (query, key, value))
    assert query.shape[-1] == value.shape[-1] and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    assert offsets.diff().max() <= longest
    sides = options.get("window_size_left"), 0 if causal else options.get("window_size_right")
    left, right = (len(query) if side is None or side < 0 else side for side in sides)
    states = [each.float().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (query, key, value)]
    for start, end in itertools.pairwise(offsets.tolist()):
        q, k, v = (each[start:end].transpose(0, 1) for each in states)
        seen = torch.ones(end - start, end - start, dtype=torch.bool).tril(right).triu(-left)
        scores = (q @ k.mT * _scale(query, options)).masked_fill(~seen, -torch.inf)
        kept = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed + start))) >= dropout
        yield slice(start, end), scores, kept / (1 - dropout), q, k, v


def _scale(query, options):
    return options.get("scale") or query.shape[-1] ** -0.5


def flash_forward(query, key, value, offsets, _offsets, longest, _longest, dropout, causal, _debug, **options):
    seed = _draw_seed(dropout)
    output, log_sums = query.new_empty(query.shape), torch.empty(query.shape[1], len(query))
    for tokens, scores, kept, _, _, v in _examples(query, key, value, offsets, longest, dropout, causal, seed, options):
        output[tokens] = (scores.softmax(-1) * kept @ v).transpose(0, 1)
        log_sums[:, tokens] = scores.logsumexp(-1)
    return output, log_sums, seed, torch.zeros(()), torch.zeros(0)


def flash_backward(upstream, query, key, value, output, log_sums, offsets, _k, longest, _max, *rest, **options):
    """As the kernel does it: the weights come from `log_sums`, and the softmax's own term from `output`."""
    dropout, causal, seed, _unused = rest
    assert log_sums.shape == (query.shape[1], len(query)) and log_sums.dtype == torch.float32
    assert log_sums.is_contiguous() and output.dtype == upstream.dtype == query.dtype
    gradients, scale = torch.empty(3, *query.shape), _scale(query, options)
    for tokens, scores, kept, q, k, v in _examples(query, key, value, offsets, longest, dropout, causal, seed, options):
        d_output, result = (each[tokens].float().transpose(0, 1) for each in (upstream, output))
        weights = (scores - log_sums[:, tokens, None]).exp()
        d_scores = weights * (d_output @ v.mT * kept - (d_output * result).sum(-1, keepdim=True)) * scale
        gradients[:, tokens] = torch.stack([d_scores @ k, d_scores.mT @ q, (weights * kept).mT @ d_output]).transpose(
            1, 2
        )
    pairs = zip(gradients, (query, key, value), strict=True)
    return tuple(each.unflatten(1, (states.shape[1], -1)).sum(2).to(states.dtype) for each, states in pairs)


def flash_scratch(query, key):
    """What the backward kernel allocates for itself, for states with their heads in the second dimension."""
    expanded = [torch.empty_like(query) for _ in range(2 * (key.shape[1] != query.shape[1]))]
    return [torch.empty_like(query, dtype=torch.float32), *expanded]


def rms_norm(inputs, shape, weight, epsilon):
    assert weight.dtype == inputs.dtype and len(shape) == 1
    factor = (inputs.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (inputs * factor * weight).to(inputs.dtype), factor


def rms_norm_backward(upstream, inputs, shape, factor, weight, wanted):
    normal, scaled = inputs * factor, upstream.float() * weight
    d_inputs = factor * (scaled - normal * (scaled * normal).mean(-1, keepdim=True))
    d_weight = (upstream * normal).reshape(-1, *shape).sum(0)
    return d_inputs.to(inputs.dtype), d_weight.to(weight.dtype)


def wide_addmm(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    assert left.dtype == right.dtype in HALF and total.dtype == out.dtype == out_dtype == torch.float32
    return torch.addmm(total, left.float(), right.float(), beta=beta, alpha=alpha, out=out)


def histc(values, *args, **kwargs):
    return torch.histc(values.float(), *args, **kwargs).to(values.dtype)  # CUDA's also takes integers


def in_fp32(op):
    """As a GPU multiplies. Most CPUs would take a hundred times as long over bf16."""

    def multiply(*tensors, **options):
        (dtype,) = {each.dtype for each in tensors}
        return op(*(each.float() if dtype in HALF else each for each in tensors), **options).to(dtype)

    return multiply


def scaled_mm(left, right, left_scale, right_scale, bias=None, result_scale=None, out_dtype=None, use_fast_accum=False):
    """One scale for each factor, or one for each row of the left and each column of the right."""
    assert left.dtype == right.dtype == torch.float8_e4m3fn and out_dtype == torch.bfloat16 and bias is None
    assert left.is_contiguous() and right.T.is_contiguous(), "only row-major by column-major"
    assert not any(size % 16 for size in (*left.shape, *right.shape)), "only multiples of 16"
    assert (left_scale.shape, right_scale.shape) in (((), ()), ((len(left), 1), (1, right.shape[1])))
    assert all(scale.dtype == torch.float32 and scale.is_contiguous() for scale in (left_scale, right_scale))
    return (left.float() @ right.float() * left_scale * right_scale).to(out_dtype)


KERNELS = {
    **{op: in_fp32(op) for op in (aten.mm.default, aten.addmm.default, aten.bmm.default)},
    aten._flash_attention_forward.default: flash_forward,
    aten._flash_attention_backward.default: flash_backward,
    aten._fused_rms_norm.default: rms_norm,
    aten._fused_rms_norm_backward.default: rms_norm_backward,
    aten.addmm.dtype_out: wide_addmm,
    aten._scaled_mm.default: scaled_mm,
    aten.histc.default: histc,
    aten.remainder.Tensor: torch.remainder,  # The operator itself takes no Python number.
    **{
        getattr(getattr(aten, name + suffix), overload): getattr(owner, name + suffix)  # Nor do these.
        for name in ("bitwise_and", "bitwise_left_shift", "bitwise_right_shift")
        for owner, suffix, overload in ((torch, "", "Tensor"), (torch, "", "Tensor_out"), (torch.Tensor, "_", "Tensor"))
    },
}


def attention_backend(query, key, value, mask):
    """The kernel that torch up to 2.13 gives `scaled_dot_product_attention` on an H100."""
    half, size = query.dtype in HALF, query.shape[-1]
    if half and size <= 128 and torch.backends.cuda.cudnn_sdp_enabled():
        return "cudnn"
    if half and mask is None and size == value.shape[-1] <= 256:
        return "flash"
    return "efficient" if query.shape[-3] == key.shape[-3] else "math"


def fused_attention(launch):
    """`scaled_dot_product_attention` as one kernel each way, counted under the name of its backend."""

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, settings, query, key, value, mask):
            ctx.name = f"{attention_backend(query, key, value, mask)}_attention"
            ctx.settings = settings

            def run(*inputs):
                ctx.seed = _draw_seed(settings[0])
                return _by_token(_masked(settings, ctx.seed, *inputs))

            ctx.save_for_backward(query, key, value, mask)
            return launch(ctx.name, run, query, key, value, mask, seeded=True)

        @staticmethod
        def backward(ctx, upstream):
            def run(upstream, *inputs):
                leaves = inputs if ctx.needs_input_grad[4] else inputs[:3]
                rest = inputs[len(leaves) :]
                found = _gradients(lambda *states: _masked(ctx.settings, ctx.seed, *states, *rest), leaves, upstream)
                return *map(_by_token, found), *(None for _ in rest)

            return None, *launch(f"{ctx.name}_backward", run, upstream, *ctx.saved_tensors)

    def attention(query, key, value, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
        assert enable_gqa or query.shape[-3] == key.shape[-3]
        assert len({each.device for each in (query, key, value, mask) if each is not None}) == 1, "mixed devices"
        return Attention.apply((dropout, causal, scale), query, key, value, mask)

    return attention


def _by_token(states):
    """CUDA's kernels give [batch, heads, tokens, size] with the heads of a token side by side in memory."""
    return states.transpose(1, 2).contiguous().transpose(1, 2)


def _masked(settings, seed, query, key, value, mask):
    dropout, causal, scale = settings
    seen = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril() if causal else mask
    return _attend(query, key, value, seen, scale, dropout, seed)
