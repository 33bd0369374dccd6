"""A stand-in for FlashAttention's kernel for packed sequences, as torch offers it in `_flash_attention_forward`.

It refuses what `mha_varlen_fwd` and `mha_varlen_bwd` in torch's flash_api.cpp refuse. It also refuses inputs on which
the real kernel would fault or silently go wrong: rows that are not aligned, and lengths that do not fit the tensors.
torch's own derivative calls `backward`. The arithmetic is plain attention in fp32, one sequence at a time.
"""

import itertools
import math

import torch

from tests.support.gpu.device import current_gpu

_SMALL_SHARED_MEMORY = [(8, 6), (8, 7), (8, 9), (12, 0), (12, 1)]


def can_use(params, debug=False):
    """Stands in for `torch.backends.cuda.can_use_flash_attention`, by the rules of torch's sdp_utils.cpp."""
    inputs = query, key, value = params.query, params.key, params.value
    size, is_training = query.shape[-1], torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and (8, 0) <= current_gpu().capability <= (12, 1)
        and query.dtype in (torch.float16, torch.bfloat16)
        and all(each.is_cuda and each.ndim == 4 and each.dtype == query.dtype for each in inputs)
        and all(each.shape[2] and each.shape[3] == size <= 256 and each.stride(3) == 1 for each in inputs)
        and params.attn_mask is None
        and not (params.is_causal and query.shape[2] != key.shape[2])
        and key.shape[1] == value.shape[1]
        and (query.shape[1] % key.shape[1] == 0 if params.enable_gqa else query.shape[1] == key.shape[1])
        and (not is_training or _has_backward(size, params.dropout))
    )


def forward(query, key, value, cu_query, cu_key, max_query, max_key, dropout, is_causal, return_debug_mask, **options):
    _check(query, key, value, cu_query, cu_key, max_query, max_key, dropout)
    _require(dropout or not return_debug_mask, "return_softmax is only supported when p_dropout > 0.0")
    rng_state = torch.randint(2**62, (2,)) if dropout else torch.zeros(2, dtype=torch.int64)
    scorer = _Scorer(query, key, dropout, is_causal, rng_state, **options)
    output, logsumexp = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for rows, columns in zip(_slices(cu_query), _slices(cu_key), strict=True):
        scores, kept = scorer(rows, columns)
        logsumexp[:, rows] = scores.logsumexp(-1).nan_to_num(neginf=math.inf)  # a query that sees no key gets zeros
        weights = (scores - logsumexp[:, rows, None]).exp()
        output[rows] = (weights * kept @ _by_head(value[columns], query)).transpose(0, 1)
    return output, logsumexp, rng_state, torch.zeros((), dtype=torch.int64), query.new_empty(0)


def backward(gradient, query, key, value, output, logsumexp, *arguments, **options):
    """Returns the three gradients. As in the real kernel, they follow from the given `output` and `logsumexp`."""
    cu_query, cu_key, max_query, max_key, dropout, is_causal, rng_state, _ = arguments
    _check(query, key, value, cu_query, cu_key, max_query, max_key, dropout)
    _require(gradient.dtype == output.dtype == query.dtype, "query, out and dout must have the same dtype")
    _require(gradient.shape == output.shape == query.shape, "query, out and dout must have the same shape")
    _require(logsumexp.dtype == torch.float32 and logsumexp.is_contiguous(), "logsumexp must be contiguous fp32")
    _require(logsumexp.shape == (query.shape[1], len(query)), "logsumexp must have the shape (heads, tokens)")
    _require(_has_backward(query.shape[2], dropout), "this GPU has no backward pass for that head size")
    scorer = _Scorer(query, key, dropout, is_causal, rng_state, **options)
    d_query, d_key, d_value = map(torch.zeros_like, (query, key, value))
    for rows, columns in zip(_slices(cu_query), _slices(cu_key), strict=True):
        scores, kept = scorer(rows, columns)
        d_out, out, q = (_by_head(each[rows], query) for each in (gradient, output, query))
        k, v = (_by_head(each[columns], query) for each in (key, value))
        weights = (scores - logsumexp[:, rows, None]).exp()
        d_scores = weights * (d_out @ v.mT * kept - (d_out * out).sum(-1, keepdim=True)) * scorer.scale
        d_query[rows] = (d_scores @ k).transpose(0, 1)
        for result, by_head in ((d_key, d_scores.mT @ q), (d_value, (weights * kept).mT @ d_out)):
            result[columns] = by_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return d_query, d_key, d_value


class _Scorer:
    """Gives one sequence after another its masked scores, and the factors of its dropout."""

    def __init__(self, query, key, dropout, is_causal, rng_state, scale=None, **window):
        self._query, self._key, self._dropout = query, key, dropout
        self.scale = query.shape[2] ** -0.5 if scale is None else scale
        sizes = window.pop("window_size_left", None), window.pop("window_size_right", None)
        _require(not window, f"the stand-in does not take {list(window)}")
        self._left, right = (math.inf if size is None or size < 0 else size for size in sizes)
        self._right = 0 if is_causal else right
        self._generator = torch._C.Generator().manual_seed(int(rng_state[0]))

    def __call__(self, rows, columns):
        scores = _by_head(self._query[rows], self._query) @ _by_head(self._key[columns], self._query).mT * self.scale
        _, queries, keys = scores.shape
        ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]  # the last query meets the last key
        scores = scores.masked_fill((ahead > self._right) | (ahead < -self._left), -math.inf)
        return scores, (torch.rand(scores.shape, generator=self._generator) >= self._dropout) / (1 - self._dropout)


def _has_backward(size, dropout):
    return size <= 192 or (size > 224 and not dropout) or current_gpu().capability not in _SMALL_SHARED_MEMORY


def _slices(cu_seqlens):
    return [slice(*ends) for ends in itertools.pairwise(torch._C.TensorBase.tolist(cu_seqlens))]


def _by_head(rows, query):
    """Returns (the query's heads, rows, head_dim) in fp32."""
    return rows.float().transpose(0, 1).repeat_interleave(query.shape[1] // rows.shape[1], 0)


def _check(query, key, value, cu_query, cu_key, max_query, max_key, dropout):
    _require(current_gpu().capability >= (8, 0), "only Ampere GPUs or newer are supported")
    _require(query.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16 are supported")
    _require(key.dtype == value.dtype == query.dtype, "query, key and value must have the same dtype")
    _require(cu_query is not None and cu_key is not None, "the stand-in takes only packed sequences")
    _require(query.ndim == key.ndim == 3, "packed inputs must have the shape (tokens, heads, head_dim)")
    size = query.shape[2]
    _require(size <= 256 and size % 8 == 0, "the head size must be a multiple of 8, and at most 256")
    _require(
        key.shape == value.shape and key.shape[2] == size, "key and value must have one shape, and query's head size"
    )
    _require(query.shape[1] % key.shape[1] == 0, "the heads of key and value must divide those of query")
    _require(0 <= dropout < 1, "the dropout must be below 1")
    for each in (query, key, value):
        _require(each.stride(-1) == 1, "an input must have a contiguous last dimension")
        steps = [stride for stride, length in zip(each.stride()[:2], each.shape, strict=False) if length > 1]
        _require(all(step % 8 == 0 for step in (each.storage_offset(), *steps)), "misaligned address")
    for cu_seqlens, longest, rows in ((cu_query, max_query, query), (cu_key, max_key, key)):
        _require(cu_seqlens.dtype == torch.int32, "cu_seqlens must have dtype int32")
        _require(cu_seqlens.is_contiguous(), "cu_seqlens must be contiguous")
        _require(cu_seqlens.shape == (cu_query.numel(),), "cu_seqlens must have the shape (batch_size + 1)")
        _require(len(cu_seqlens) > 1, "the batch size must be positive")
        slices = _slices(cu_seqlens)
        _require(slices[0].start == 0 and slices[-1].stop == len(rows), "cu_seqlens must cover all the rows")
        _require(all(0 <= each.stop - each.start <= longest for each in slices), "a sequence exceeds max_seqlen")


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"FlashAttention: {message}.")
