"""Pretrained towers, each split into a frozen trunk and a trained tail (the last block and the projection).

    tower = load_tower("ViT-B/16", "image")
    z = tower.tail(tower.trunk(pixels))          # the library's own embedding, not normalised

All that depends on how clip-anytorch and transformers lay out their models is in the last section.
"""

import hashlib
import os
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IMAGENET_COLOURS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP_COLOURS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class WeightsError(ValueError):
    """Pretrained weights cannot be had or used."""


def choose_precision(device: torch.device) -> str:
    """bf16 where the hardware has it. Where it is only emulated it is several times slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def fingerprint(module: nn.Module) -> str:
    """A hash of the weights, which differs between precisions too."""
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


class Block(nn.Module):
    """A transformer block. `scales` are DINOv2's gains on its two branches; `post_norm` is BERT's order of layer norms."""

    def __init__(
        self,
        linears: Sequence[nn.Linear],
        norms: Sequence[nn.LayerNorm],
        heads: int,
        activation: Callable[[Tensor], Tensor],
        scales: Sequence[nn.Parameter] = (),
        post_norm: bool = False,
    ) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out, self.fc1, self.fc2 = linears
        self.norm1, self.norm2 = norms
        self.scales = nn.ParameterList(scales)
        self.heads, self.activation, self.post_norm = heads, activation, post_norm

    def _add(self, x: Tensor, branch: Tensor, index: int) -> Tensor:
        return torch.addcmul(x, branch, self.scales[index]) if self.scales else x + branch

    def _feed_forward(self, x: Tensor) -> Tensor:
        h = self.norm1(x) if self.post_norm else self.norm2(x)
        branch = self.fc2(self.activation(self.fc1(h.to(self.fc1.weight.dtype))))
        return self.norm2(h + branch) if self.post_norm else self._add(x, branch, 1)

    def forward(self, x: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
        """x: (n, T, d). mask: (n, T), false on padding. -> (n, T, d)"""
        h = x if self.post_norm else self.norm1(x)
        h = h.to(torch.bfloat16 if torch.is_autocast_enabled(x.device.type) else self.q.weight.dtype)
        q, k, v = (
            layer(h).unflatten(2, (self.heads, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v)
        )  # (n, H, T, d/H)
        attended = F.scaled_dot_product_attention(q, k, v, None if mask is None else mask[:, None, None], is_causal=causal)
        return self._feed_forward(self._add(x, self.out(attended.transpose(1, 2).flatten(2)), 0))

    def one_query(self, x: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """The block's output (n, d) at one token, `query` (n, d), of zero-mean tokens x (n, T, d).

        The key matrix is folded into the query and the value matrix is applied after pooling, so no matrix multiplies all
        the tokens. The layer norm is folded too: what is left of it is one number a token.
        """
        norm = self.norm1
        inverse_std = (torch.linalg.vector_norm(x, dim=2).to(query.dtype).square() / x.shape[2] + norm.eps).rsqrt()[:, None]
        q = self.q(norm(query)).unflatten(1, (self.heads, -1))  # (n, H, d/H)
        keys = (self.k.weight * (norm.weight * q.shape[2] ** -0.5)).unflatten(0, (self.heads, -1))
        scores = torch.einsum("nhe,hed->nhd", q, keys) @ x.mT * inverse_std  # (n, H, T); biases shift all T scores alike
        if mask is not None:
            scores = scores.masked_fill(~mask[:, None], -torch.inf)
        pooled = (scores.softmax(2) * inverse_std) @ x  # (n, H, d)
        values = torch.einsum("nhd,hed->nhe", pooled, (self.v.weight * norm.weight).unflatten(0, (self.heads, -1)))
        return self._feed_forward(self._add(query, self.out(values.flatten(1) + self.v(norm.bias)), 0))


class Trunk(nn.Module):
    """Everything below the last block: 8-bit pixels (n, S, S, 3) or unpadded token ids (n, T) -> tokens (n, T, d)."""

    def __init__(self, stem: nn.Module, blocks: Iterable[Block], causal: bool = False) -> None:
        super().__init__()
        self.stem, self.blocks, self.causal = stem, nn.ModuleList(blocks), causal
        self.centre = True
        self.requires_grad_(False)

    def use_bf16(self) -> None:
        """Only the matrices: the residual stream and the layer norms stay in float32."""
        for layer in self.blocks.modules():
            if isinstance(layer, nn.Linear):
                layer.bfloat16()

    @torch.no_grad()
    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            x = self.stem(inputs).contiguous()
            for block in self.blocks:
                x = block(x, causal=self.causal)
        # In a pre-norm tower only layer norms read the residual stream, so a token's mean never matters.
        return x - x.mean(2, keepdim=True) if self.centre else x


class Tail(nn.Module):
    """The trained part. `read` says what the embedding is: the "first" token, the "last", or the "mean" of all."""

    offset: Tensor

    def __init__(self, block: Block, norm: nn.Module, projection: Tensor | None, read: str) -> None:
        super().__init__()
        self.block, self.norm, self.read = block.requires_grad_(True), norm.requires_grad_(False), read
        # DINO and MiniLM have no projection of their own, so theirs starts as the identity.
        self.projection = nn.Parameter(torch.eye(block.q.in_features) if projection is None else projection.detach().contiguous())
        self.dim = self.projection.shape[1]
        self.register_buffer("offset", torch.zeros(self.dim))

    def _project(self, x: Tensor) -> Tensor:
        return self.norm(x) @ self.projection - self.offset

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Trunk tokens (n, T, d), padded past `lengths` (n,) -> embeddings (n, dim), not normalised."""
        dtype = self.projection.dtype
        if lengths is None:
            lengths, mask = torch.full((len(x),), x.shape[1], device=x.device), None
        else:
            mask = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
        if self.read == "mean":
            h = self.block(x.to(dtype), mask)
            return self._project((h if mask is None else h * mask[..., None]).sum(1) / lengths[:, None])
        query = x[:, 0] if self.read == "first" else x[torch.arange(len(x), device=x.device), lengths - 1]
        return self._project(
            self.block.one_query(x if torch.is_autocast_enabled(x.device.type) else x.to(dtype), query.to(dtype), mask)
        )

    def all_tokens(self, x: Tensor) -> Tensor:
        """An image's trunk tokens (n, T, d) -> the embedding of every token (n, T, dim), the class token first."""
        return self._project(self.block(x.to(self.projection.dtype)))

    @torch.no_grad()
    def append(self, mean: Tensor, matrix: Tensor) -> None:
        """Fold z -> (z - mean)·matrix into the projection."""
        self.projection.copy_(self.projection @ matrix)
        self.offset.copy_((self.offset + mean) @ matrix)


@dataclass
class Tower:
    trunk: Trunk
    tail: Tail
    size: int = 0  # an image tower's own input size
    patch: int = 0  # if not 0, any multiple of this is a valid size too
    tokenize: Callable[[list[str]], list[list[int]]] | None = None  # a text tower's: unpadded, cut to fit, end token kept
    logit_scale: float = 100.0

    def to(self, device: torch.device, precision: str = "fp32") -> "Tower":
        if precision == "bf16":
            self.trunk.use_bf16()
        self.trunk.to(device)
        self.tail.to(device)
        return self


# Reading the libraries' models


class Colours(nn.Module):
    """8-bit pixels (n, S, S, 3) -> (n, 3, S, S), standardised by the encoder's own statistics."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("std", 255 * torch.tensor(std))

    def forward(self, pixels: Tensor) -> Tensor:
        return ((pixels - self.mean) / self.std).permute(0, 3, 1, 2)


class _OpenAIStem(nn.Module):
    def __init__(self, embed: nn.Module, positions: nn.Parameter, class_token: nn.Parameter | None = None) -> None:
        super().__init__()
        self.embed, self.positions, self.class_token = embed, positions, class_token

    def forward(self, inputs: Tensor) -> Tensor:
        x = self.embed(inputs)
        if self.class_token is not None:
            x = torch.cat([self.class_token.expand(len(x), 1, -1), x.flatten(2).mT], 1)
        return x + self.positions[: x.shape[1]]


def _quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x) if x.requires_grad else F.silu(x.mul_(1.702), inplace=True).div_(1.702)


def _tower(
    stem: Sequence[nn.Module], blocks: list[Block], norm: nn.Module, projection: Tensor | None, read: str, **facts: Any
) -> Tower:
    trunk = Trunk(nn.Sequential(*stem), blocks[:-1], causal=read == "last")
    trunk.centre = not blocks[-1].post_norm
    return Tower(trunk.eval(), Tail(blocks[-1], norm, projection, read), **facts)


def _openai_block(source: Any) -> Block:
    attention = source.attn
    qkv = [nn.Linear(attention.embed_dim, attention.embed_dim, device="meta") for _ in range(3)]
    for layer, weight, bias in zip(qkv, attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True):
        layer.weight, layer.bias = nn.Parameter(weight.detach().clone()), nn.Parameter(bias.detach().clone())
    return Block(
        [*qkv, attention.out_proj, source.mlp.c_fc, source.mlp.c_proj],
        [source.ln_1, source.ln_2],
        attention.num_heads,
        _quick_gelu,
    )


def _is_official(file: str) -> bool:
    from clip.clip import _MODELS

    with open(file, "rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return any(digest in url for url in _MODELS.values())


def _openai_towers(name: str) -> dict[str, Tower]:
    warnings.filterwarnings("ignore", "pkg_resources is deprecated")
    import clip

    if not os.path.isfile(name) or _is_official(name):
        model = clip.load(name, device="cpu")[0]
    else:  # OpenAI's own files are TorchScript, which can run code, so any other file must be a plain state dict
        model = clip.model.build_model(torch.load(name, map_location="cpu", weights_only=True)).float()

    def tokenize(texts: list[str]) -> list[list[int]]:
        rows = clip.tokenize(texts, model.context_length, truncate=True).tolist()
        return [row[: row.index(max(row)) + 1] for row in rows]  # the end token has the highest id

    visual, scale = model.visual, model.logit_scale.exp().item()
    image_stem = (
        Colours(*CLIP_COLOURS),
        _OpenAIStem(visual.conv1, visual.positional_embedding, visual.class_embedding),
        visual.ln_pre,
    )
    text_stem = [_OpenAIStem(model.token_embedding, model.positional_embedding)]
    image_blocks, text_blocks = ([_openai_block(block) for block in part.transformer.resblocks] for part in (visual, model))
    return {
        "image": _tower(
            image_stem, image_blocks, visual.ln_post, visual.proj, "first", size=visual.input_resolution, logit_scale=scale
        ),
        "text": _tower(text_stem, text_blocks, model.ln_final, model.text_projection, "last", tokenize=tokenize),
    }


def _hub_blocks(model: Any) -> list[Block]:
    """transformers renames inner attributes between releases, so parts are found by type and order, and q, k, v by any name."""
    config, blocks = model.config, []
    activation: Any = {"gelu": F.gelu, "quick_gelu": _quick_gelu}[config.hidden_act]
    for layer in next(part for part in model.modules() if isinstance(part, nn.ModuleList)):
        linears = {name: part for name, part in layer.named_modules() if isinstance(part, nn.Linear)}
        qkv = [
            linears.pop(next(n for n in linears if re.search(rf"\.({role}|{role[0]}_proj)$", n)))
            for role in ("query", "key", "value")
        ]
        norms = [part for part in layer.modules() if isinstance(part, nn.LayerNorm)]
        scales = [scale for name, scale in layer.named_parameters() if name.endswith("lambda1")]
        blocks.append(
            Block([*qkv, *linears.values()], norms, config.num_attention_heads, activation, scales, config.model_type == "bert")
        )
    return blocks


def _hub_model(name: str, auto_class: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()  # its notes on unused weights read like faults; missing ones are refused below
    transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"leave": False, "delay": 2}))
    model, info = getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    if absent := [key for key in info["missing_keys"] if not key.startswith("pooler")]:  # transformers would leave them random
        raise ValueError(f"the checkpoint lacks {absent[0]}")
    return model.eval()


def _hub_tokenizer(name: str, limit: int) -> Callable[[list[str]], list[list[int]]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("its tokenizer files are missing")
    return lambda texts: tokenizer(texts, truncation=True, max_length=limit)["input_ids"]


def _hub_towers(name: str) -> dict[str, Tower]:
    model = _hub_model(name, "AutoModel")
    config = model.config
    if config.model_type == "clip":
        vision, text = model.vision_model, model.text_model
        stem = Colours(*CLIP_COLOURS), vision.embeddings, vision.pre_layrnorm
        facts = {"size": vision.config.image_size, "logit_scale": model.logit_scale.exp().item()}
        tokenize = _hub_tokenizer(name, text.config.max_position_embeddings)
        return {
            "image": _tower(stem, _hub_blocks(vision), vision.post_layernorm, model.visual_projection.weight.T, "first", **facts),
            "text": _tower(
                [text.embeddings],
                _hub_blocks(text),
                text.final_layer_norm,
                model.text_projection.weight.T,
                "last",
                tokenize=tokenize,
            ),
        }
    if config.model_type in ("dinov2", "vit"):
        facts = {"size": 224, "patch": config.patch_size} if config.model_type == "dinov2" else {"size": config.image_size}
        return {
            "image": _tower(
                [Colours(*IMAGENET_COLOURS), model.embeddings], _hub_blocks(model), model.layernorm, None, "first", **facts
            )
        }
    if config.model_type == "bert":
        tokenize = _hub_tokenizer(name, min(128, config.max_position_embeddings))
        return {"text": _tower([model.embeddings], _hub_blocks(model), nn.Identity(), None, "mean", tokenize=tokenize)}
    return {}


def _is_openai(name: str) -> bool:
    return os.path.isfile(name) or (name.startswith("ViT-") and not os.path.isdir(name))


def _loading(name: str, flag: str, load: Callable[[], Any]) -> Any:
    try:
        if not os.path.exists(name) and name.endswith((".pt", ".pth")):
            raise FileNotFoundError("no such file")
        return load()
    except Exception as error:  # the libraries raise many kinds, and all have the same cure
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:120]
        raise WeightsError(
            f"cannot load {flag} {name} ({reason}): check the network, give {flag} a local copy (a model folder, OpenAI's own "
            "file or a CLIP state dict), or use --preset small"
        ) from error


def load_towers(name: str, flag: str = "the encoder") -> dict[str, Tower]:
    """A model's "image" and "text" towers, whichever it has, in float32 on the CPU.

    name: one of OpenAI's ViTs ("ViT-B/16") or its file, or the hub name or folder of a CLIP, DINO, DINOv2 or mean-pooled BERT.
    """
    return _loading(name, flag, lambda: _openai_towers(name) if _is_openai(name) else _hub_towers(name))


def load_tower(name: str, kind: str, flag: str = "the encoder") -> Tower:
    if tower := load_towers(name, flag).get(kind):
        return tower
    raise WeightsError(
        f"{flag} {name} has no {kind} tower: give a CLIP or a {'DINO' if kind == 'image' else 'BERT sentence'} model"
    )


class ImageClassifier(nn.Module):
    """A hub classifier: 8-bit pixels (n, S, S, 3) -> probabilities (n, len(names)). `size` is S, or 0 if any will do."""

    def __init__(self, name: str, flag: str = "the classifier") -> None:
        super().__init__()
        self.colours = Colours(*IMAGENET_COLOURS)
        self.model = _loading(name, flag, lambda: _hub_model(name, "AutoModelForImageClassification"))
        self.size = getattr(self.model.config, "image_size", 0)
        self.names = [label for _, label in sorted(self.model.config.id2label.items())]

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(self.colours(pixels).to(self.model.dtype)).logits.float().softmax(1)


def is_clip(name: str, flag: str = "the encoder") -> bool:
    from transformers import AutoConfig

    return _is_openai(name) or _loading(name, flag, lambda: AutoConfig.from_pretrained(name)).model_type == "clip"
