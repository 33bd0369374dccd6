"""One text encoder, feeding a gloss decoder and a pose decoder."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from train_entry.tasks.text_to_pose.spec import PoseModel
from train_entry.tasks.text_to_pose.transformer import Cache, Memory, Stack, real_places

PADDING, UNKNOWN, START, END = range(4)
SPECIAL_TOKENS = 4


def _stack(keys: PoseModel, is_decoder: bool) -> Stack:
    return Stack(keys.hidden_size, keys.layers, keys.heads, keys.dropout, is_decoder)


class ScaledEmbedding(nn.Embedding):
    """Small weights, scaled up, learn at the pace of the other layers."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.embedding_dim**-0.5)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * math.sqrt(self.embedding_dim)


class GlossDecoder(nn.Module):
    def __init__(self, keys: PoseModel, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding = ScaledEmbedding(vocabulary_size, keys.hidden_size)
        self.stack = _stack(keys, is_decoder=True)
        self.output = nn.Linear(keys.hidden_size, vocabulary_size)

    def forward(self, targets: Tensor, memory: Memory) -> Tensor:
        """The logits of each target, given only those before it."""
        shifted = functional.pad(targets[:, :-1], (1, 0), value=START)
        return self.output(self.stack(self.embedding(shifted), memory=memory))

    def search(self, memory: Memory, beams: int) -> list[list[int]]:
        """Beam search, ranked at the end by the mean log-probability. One beam is greedy decoding."""
        count, device = len(memory.real), memory.real.device
        memory = Memory(memory.states.repeat_interleave(beams, 0), memory.real.repeat_interleave(beams, 0))
        limits, cache = 2 * memory.real.sum(1) + 10, Cache()
        tokens = torch.full((count * beams, 1), START, device=device)
        scores = torch.full((count, beams), -torch.inf, device=device).index_fill(1, tokens.new_zeros(1), 0)
        ended = torch.zeros(count * beams, dtype=torch.bool, device=device)
        while not ended.all():
            following = self.output(self.stack(self.embedding(tokens[:, -1:]), memory=memory, cache=cache))[:, 0]
            following = following.float().log_softmax(1)
            following[:, :END] = -torch.inf
            following[ended] = -torch.inf
            following[ended, PADDING] = 0
            scores, choices = (scores.view(-1, 1) + following).view(count, -1).topk(beams)
            rows = (choices // following.shape[1] + beams * torch.arange(count, device=device)[:, None]).flatten()
            tokens = torch.cat([tokens[rows], choices.view(-1, 1) % following.shape[1]], 1)
            cache.reorder(rows)
            ended = (tokens[:, -1] < SPECIAL_TOKENS) | (cache.steps >= limits) | scores.flatten().isinf()
        tokens = tokens.view(count, beams, -1)[:, :, 1:]
        best = (scores / (tokens != PADDING).sum(2).clamp(min=1)).argmax(1)
        return [[t for t in row if t >= SPECIAL_TOKENS] for row in tokens[torch.arange(count), best].tolist()]


class PoseDecoder(nn.Module):
    """Works on standardised frames."""

    def __init__(self, keys: PoseModel, dim: int) -> None:
        super().__init__()
        self.noise = keys.pose_noise
        self.input = nn.Linear(dim, keys.hidden_size)
        self.stack = _stack(keys, is_decoder=True)
        self.output = nn.Linear(keys.hidden_size, dim + 1)

    def forward(self, targets: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        """Each frame, and the logit of its being the last, given only the frames before it."""
        earlier = targets[:, :-1]
        if self.training and self.noise:
            earlier = earlier + self.noise * torch.randn_like(earlier)
        return self._next(functional.pad(earlier, (0, 0, 1, 0)), memory, None)

    def generate(self, memory: Memory, most_frames: int) -> list[Tensor]:
        """Stops at the median length: where it has become more likely than not that a frame so far was the last."""
        frames = [memory.states.new_zeros(len(memory.real), 1, self.input.in_features)]
        going_on = torch.ones(len(memory.real), device=memory.real.device)
        lengths, cache = torch.zeros_like(going_on, dtype=torch.long), Cache()
        while cache.steps < most_frames and (going_on >= 0.5).any():
            lengths += going_on >= 0.5
            frame, stop = self._next(frames[-1], memory, cache)
            frames.append(frame)
            going_on *= torch.sigmoid(-stop[:, 0])
        return [pose[:length] for pose, length in zip(torch.cat(frames[1:], 1), lengths.tolist(), strict=True)]

    def _next(self, earlier: Tensor, memory: Memory, cache: Cache | None) -> tuple[Tensor, Tensor]:
        output = self.output(self.stack(self.input(earlier), memory=memory, cache=cache)).float()
        return output[..., :-1], output[..., -1]


class Signer(nn.Module):
    def __init__(self, keys: PoseModel, words: int, glosses: int | None, pose_dim: int | None) -> None:
        super().__init__()
        self.embedding = ScaledEmbedding(words, keys.hidden_size)
        self.encoder = _stack(keys, is_decoder=False)
        self.gloss = GlossDecoder(keys, glosses) if glosses else None
        self.pose = PoseDecoder(keys, pose_dim) if pose_dim else None

    def encode(self, words: Tensor, lengths: Tensor) -> Memory:
        real = real_places(lengths, words.shape[1])
        return Memory(self.encoder(self.embedding(words), real), real)
