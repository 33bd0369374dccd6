"""The text-to-pose model: one text encoder, which feeds a gloss decoder and a pose decoder."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from train_entry.tasks.text_to_pose.spec import PoseModel
from train_entry.tasks.text_to_pose.transformer import KVCache, Memory, Stack, length_mask

PADDING, UNKNOWN, START, END = range(4)
SPECIAL_TOKENS = 4


class ScaledEmbedding(nn.Embedding):
    """An embedding with small weights and a scaled-up output, which learns at the pace of the other layers."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.embedding_dim**-0.5)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * math.sqrt(self.embedding_dim)


class GlossDecoder(nn.Module):
    """An autoregressive decoder of gloss tokens."""

    def __init__(self, config: PoseModel, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding = ScaledEmbedding(vocabulary_size, config.hidden_size)
        self.stack = Stack(config, is_decoder=True)
        self.output = nn.Linear(config.hidden_size, vocabulary_size)

    def forward(self, targets: Tensor, memory: Memory) -> Tensor:
        """Returns the logits, (batch, glosses, vocabulary), of each target given only those before it."""
        shifted = functional.pad(targets[:, :-1], (1, 0), value=START)
        return self.output(self.stack(self.embedding(shifted), memory=memory))

    def search(self, memory: Memory, beams: int) -> list[list[int]]:
        """Returns each text's gloss ids by beam search, ranked by mean log-probability. One beam is greedy."""
        batch_size, device = len(memory.mask), memory.mask.device
        memory = Memory(memory.states.repeat_interleave(beams, 0), memory.mask.repeat_interleave(beams, 0))
        limits = 2 * memory.mask.sum(1) + 10
        cache = KVCache()
        tokens = torch.full((batch_size * beams, 1), START, device=device)
        # Only the first beam starts alive, or all beams would be the same.
        scores = torch.full((batch_size, beams), -torch.inf, device=device).index_fill(1, tokens.new_zeros(1), 0)
        ended = torch.zeros(batch_size * beams, dtype=torch.bool, device=device)
        while not ended.all():
            log_probs = self.output(self.stack(self.embedding(tokens[:, -1:]), memory=memory, cache=cache))[:, 0]
            log_probs = log_probs.float().log_softmax(1)
            log_probs[:, :END] = -torch.inf
            # A beam that has ended goes on with padding, at no cost.
            log_probs[ended] = -torch.inf
            log_probs[ended, PADDING] = 0
            scores, choices = (scores.view(-1, 1) + log_probs).view(batch_size, -1).topk(beams)
            first_beams = beams * torch.arange(batch_size, device=device)[:, None]
            rows = (choices // log_probs.shape[1] + first_beams).flatten()
            tokens = torch.cat([tokens[rows], choices.view(-1, 1) % log_probs.shape[1]], 1)
            cache.reorder(rows)
            ended = (tokens[:, -1] < SPECIAL_TOKENS) | (cache.steps >= limits) | scores.flatten().isinf()
        tokens = tokens.view(batch_size, beams, -1)[:, :, 1:]
        best = (scores / (tokens != PADDING).sum(2).clamp(min=1)).argmax(1)
        return [[t for t in row if t >= SPECIAL_TOKENS] for row in tokens[torch.arange(batch_size), best].tolist()]


class PoseDecoder(nn.Module):
    """An autoregressive decoder of standardised frames, which also predicts whether each frame is the last."""

    def __init__(self, config: PoseModel, dim: int) -> None:
        super().__init__()
        self.noise = config.pose_noise
        self.input = nn.Linear(dim, config.hidden_size)
        self.stack = Stack(config, is_decoder=True)
        self.output = nn.Linear(config.hidden_size, dim + 1)

    def forward(self, targets: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        """Returns the frames, (batch, frames, dim), and stop logits, (batch, frames), from the targets before each."""
        previous = targets[:, :-1]
        if self.training and self.noise:
            previous = previous + self.noise * torch.randn_like(previous)
        return self._predict(functional.pad(previous, (0, 0, 1, 0)), memory, None)

    def generate(self, memory: Memory, max_frames: int) -> list[Tensor]:
        """Returns each text's pose, (frames, dim).

        It stops at the median length: where it has become more likely than not that a frame so far was the last.
        """
        frames = [memory.states.new_zeros(len(memory.mask), 1, self.input.in_features)]
        p_continues = torch.ones(len(memory.mask), device=memory.mask.device)
        lengths, cache = torch.zeros_like(p_continues, dtype=torch.long), KVCache()
        while cache.steps < max_frames and (p_continues >= 0.5).any():
            lengths += p_continues >= 0.5
            frame, stop = self._predict(frames[-1], memory, cache)
            frames.append(frame)
            p_continues *= torch.sigmoid(-stop[:, 0])
        return [pose[:length] for pose, length in zip(torch.cat(frames[1:], 1), lengths.tolist(), strict=True)]

    def _predict(self, previous: Tensor, memory: Memory, cache: KVCache | None) -> tuple[Tensor, Tensor]:
        output = self.output(self.stack(self.input(previous), memory=memory, cache=cache)).float()
        return output[..., :-1], output[..., -1]


class Signer(nn.Module):
    """The encoder with one decoder or both. `words` and `glosses` are the sizes of the vocabularies."""

    def __init__(self, config: PoseModel, words: int, glosses: int | None, pose_dim: int | None) -> None:
        super().__init__()
        self.embedding = ScaledEmbedding(words, config.hidden_size)
        self.encoder = Stack(config, is_decoder=False)
        self.gloss = GlossDecoder(config, glosses) if glosses else None
        self.pose = PoseDecoder(config, pose_dim) if pose_dim else None

    def encode(self, words: Tensor, lengths: Tensor) -> Memory:
        """Encodes padded word ids, (batch, words), of the given lengths, (batch,)."""
        mask = length_mask(lengths, words.shape[1])
        return Memory(self.encoder(self.embedding(words), mask), mask)
