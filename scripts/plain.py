"""Both methods' steps written the obvious way, on clip-anytorch's own model: what bench.py times ours against.

Nothing here is shared with the training code, so the tests use it as a reference too.
"""

import math
from typing import Any

import clip
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def standardise(pixels: Tensor) -> Tensor:
    mean, std = pixels.new_tensor(
        [[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]], dtype=torch.float32
    )
    return ((pixels / 255 - mean) / std).permute(0, 3, 1, 2).contiguous()


def logdet(z: Tensor, weights: Tensor, eps: float = 0.5) -> Tensor:
    d = z.shape[1]
    return torch.logdet(torch.eye(d, device=z.device) + d / ((weights.sum() + 1e-8) * eps) * (z.T * weights) @ z)


def compression(z: Tensor, membership: Tensor) -> Tensor:
    return torch.stack([(p.sum() + 1e-8) / (2 * len(z)) * logdet(z, p) for p in membership.T]).sum()


def ssr2_loss(
    model: Any, heads: nn.ModuleList, pixels: Tensor, texts: list[list[str]], labels: Tensor, pseudo_labels: Tensor
) -> Tensor:
    """One step from epoch 29 on. Each row of `texts` is a base prompt, four tags and four attributes."""
    image = F.normalize(model.encode_image(standardise(pixels)), dim=1)
    ranks = [0.5, 0.5 / 3, 0.5 / 3, 0.5 / 3]
    text = torch.zeros_like(image)
    for weight, column in zip(
        [0.1] + [0.65 * w for w in ranks] + [0.35 * w for w in ranks], zip(*texts, strict=True), strict=True
    ):
        text = text + weight * F.normalize(model.encode_text(clip.tokenize(list(column), truncate=True).to(image.device)), dim=1)
    loss, known, n = image.new_zeros(()), labels >= 0, len(labels)
    for z, head in zip([image, F.normalize(text, dim=1)], heads, strict=True):
        logits = head(z)
        k = logits.shape[1]
        rates = compression(z[known], F.one_hot(labels[known], k).float()) + compression(z[~known], logits[~known].softmax(1))
        loss = loss + (rates - logdet(z, z.new_ones(n)) / 2) / n
        targets = (logits.detach() / 0.02).softmax(1)
        distillation = F.cross_entropy(logits / 0.05, torch.cat([targets[n // 2 :], targets[: n // 2]]))
        mean = (logits / 0.05).softmax(1).mean(0)
        loss = loss + 0.2 * F.cross_entropy(logits[known] / 0.1, labels[known])
        loss = loss + 0.8 * (distillation + 2 * (math.log(k) + (mean * mean.log()).sum()))
        loss = loss + F.cross_entropy(logits[pseudo_labels >= 0] / 0.1, pseudo_labels[pseudo_labels >= 0])
    return loss


def all_tokens(visual: Any, pixels: Tensor) -> Tensor:
    x = visual.conv1(standardise(pixels)).flatten(2).mT
    x = torch.cat([visual.class_embedding.expand(len(x), 1, -1), x], 1) + visual.positional_embedding
    return visual.ln_post(visual.transformer(visual.ln_pre(x).transpose(0, 1)).transpose(0, 1)) @ visual.proj


def vlc_loss(model: Any, layers: nn.ModuleList, pixels: Tensor, keys: Tensor, labels: Tensor, swap: Tensor) -> Tensor:
    """Eq. 3 with λ = 0.35. `layers` are the self-attention and the cross-attention."""
    tokens = all_tokens(model.visual, pixels)
    h, n = tokens[:, 0], len(tokens)
    other = (torch.arange(n, device=h.device) + n // 2) % n
    found = (F.normalize(h.detach(), dim=1) @ keys.T).topk(10).indices
    words = keys[torch.where(swap.repeat(2)[:, None], found[other], found)]
    v = F.normalize(layers[0](tokens, tokens, tokens, need_weights=False)[0][:, 0], dim=1)
    t = F.normalize(layers[1](h[:, None], words, words, need_weights=False)[0][:, 0], dim=1)
    c, itself = v + t, torch.eye(n, dtype=torch.bool, device=h.device)
    cross = F.cross_entropy((v @ v.T + t @ t.T + c @ c.T).masked_fill(itself, -math.inf), other)
    known = labels >= 0
    similarity, same = v[known] @ v[known].T / 0.07, labels[known, None] == labels[known]
    log_ratio = similarity - (similarity.exp() * ~same).sum(1, keepdim=True).log()
    positive = same & ~itself[known][:, known]
    return 0.35 * -((log_ratio * positive).sum(1) / positive.sum(1)).mean() + 0.65 * cross
