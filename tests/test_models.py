"""The new layers."""

import pytest
import torch
import torch.nn.functional as F
from helpers import unit

from ssr2_vlc.models import Attention, ImagePrototype, ProjectionHead, TextPrototype


def test_frozen_tokens_act_as_if_joined_on():
    attention, tokens = Attention(16, 4), unit(3, 7, 16).float()
    torch.testing.assert_close(attention(tokens[:, 0], tokens[:, :1], tokens[:, 1:]), attention(tokens[:, 0], tokens))


def test_frozen_tokens_in_16_bits_give_the_same_gradients_and_are_kept_in_16_bits():
    attention, tokens = Attention(16, 4), unit(19, 7, 16).half()
    first, kept = tokens[:, :1].float().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        apart = attention(first[:, 0], first, tokens[:, 1:])[0]
    joined = attention(first[:, 0], torch.cat([first, tokens[:, 1:].float()], 1))[0]
    inputs = [first, *attention.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), inputs) for output in (apart, joined)))
    assert {x.dtype for x in kept if x.numel() == tokens[:, 1:].numel()} == {torch.float16}


def multihead(ours, token_dim):
    theirs = torch.nn.MultiheadAttention(16, 4, kdim=token_dim, vdim=token_dim, batch_first=True).double()
    with torch.no_grad():
        theirs.in_proj_bias.normal_()
        matrices = theirs.in_proj_weight.chunk(3) if token_dim == 16 else [getattr(theirs, f"{x}_proj_weight") for x in "qkv"]
        for layer, matrix, bias in zip([ours.q, ours.k, ours.v], matrices, theirs.in_proj_bias.chunk(3), strict=True):
            layer.load_state_dict({"weight": matrix} | ({} if layer is ours.k else {"bias": bias}))
        ours.out.load_state_dict(theirs.out_proj.state_dict())
    return theirs


@pytest.mark.parametrize("token_dim", [16, 10])
def test_cross_attention_is_multihead_attention(token_dim):
    ours, h, words = TextPrototype(16, token_dim, 4).double(), unit(5, 16), 3 * unit(5, 7, token_dim)
    expected, weights = multihead(ours.attention, token_dim)(h[:, None], words, words)
    torch.testing.assert_close(ours(h, words), (F.normalize(expected[:, 0], dim=1).float(), weights[:, 0]))


def test_self_attention_is_multihead_attention_at_the_class_token():
    ours, tokens = ImagePrototype(16, 4).double(), (3 * unit(5, 7, 16)).requires_grad_()
    assert isinstance(ours.attention, Attention)
    expected = F.normalize(multihead(ours.attention, 16)(tokens, tokens, tokens)[0][:, 0], dim=1).float()
    torch.testing.assert_close(ours(tokens), expected)
    grads = [torch.autograd.grad(v[:, 0].sum(), tokens) for v in (ours(tokens), expected)]
    torch.testing.assert_close(*grads, atol=1e-6, rtol=0)


def test_the_residual_prototype_starts_as_the_class_token():
    tokens = unit(5, 7, 16).float()
    torch.testing.assert_close(ImagePrototype(16, 4, residual=True)(tokens), tokens[:, 0])


def test_the_head_has_dino_s_widths_as_stored_runs_do():
    with torch.device("meta"):
        head = ProjectionHead(768)
    assert [layer.weight.shape for layer in head.mlp[::2]] == [(2048, 768), (2048, 2048), (256, 2048)]


def test_a_wide_head_has_the_inner_products_and_gradients_of_its_wide_layer():
    torch.manual_seed(0)
    head, x, weights = ProjectionHead(16, 8, 32, wide=100).double(), unit(6, 16), unit(6, 6, seed=1)

    def products_and_gradients(z):
        trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
        return z @ z.T, torch.autograd.grad((z @ z.T * weights).sum(), trained)

    wide = F.normalize(F.linear(F.normalize(head.mlp(x), dim=1), F.normalize(head.last.weight, dim=1)), dim=1)
    torch.testing.assert_close(products_and_gradients(head(x)), products_and_gradients(wide))
