"""Each formula against a plain NumPy version."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from slaterank.logs.labels import Targets
from slaterank.nn import GroupEnergyNorm, GroupTokenizer, PageDecoder, SelfGatedAttention
from slaterank.nn.attention import FARTHEST
from slaterank.nn.embedder import HistoryAttention
from slaterank.nn.inputs import DeviceInputs
from slaterank.nn.mixers import AttentionMixer, LinearMixer, RankMixer
from slaterank.nn.network import PositionTerm
from slaterank.training.loss import LISTWISE, PageLoss
from tests import tiny


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scrambled(module):
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return module.requires_grad_(False)


def linear(layer, x):
    weight = layer.weight.numpy()
    bias = layer.bias.numpy()
    return (np.einsum("rgi,gio->rgo", x, weight) if weight.ndim == 3 else x @ weight.T) + bias


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def layer_norm(layer, x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(
        x.var(-1, keepdims=True) + 1e-5
    ) * layer.weight.numpy() + layer.bias.numpy()


def feed(layers, x):
    return linear(layers[2], silu(linear(layers[0], x)))


def attention(module, x):
    gates = (
        dict(zip(module.gates, np.split(sigmoid(linear(module.gate, x)), len(module.gates), -1), strict=True))
        if module.gates
        else {}
    )
    q, k, v = np.split(linear(module.qkv, x * gates.get("x", 1)), 3, -1)
    q = q * gates.get("q", 1)
    k = k * gates.get("k", 1)
    out = np.zeros_like(x)
    for head, part in enumerate(np.split(np.arange(x.shape[1]), module.heads)):
        for slot in range(len(x)):
            bias = module.distance_bias.numpy()[np.minimum(slot - np.arange(slot + 1), FARTHEST), head]
            weights = softmax(k[: slot + 1, part] @ q[slot, part] / np.sqrt(len(part)) + bias)
            out[slot, part] = weights @ v[: slot + 1, part]
    return linear(module.out, out * gates.get("out", 1))


def test_energy_norm_starts_from_the_first_batch_then_moves_slowly():
    norm = scrambled(GroupEnergyNorm([2, 3]))
    first = torch.randn(7, 5) * 30
    second = torch.randn(4, 5)
    norm(first)
    y = norm(second).numpy()
    for group, columns in enumerate((slice(0, 2), slice(2, 5))):
        old, new = (np.sqrt(np.mean(x.numpy()[:, columns] ** 2)) for x in (first, second))
        expected = second.numpy()[:, columns] / (0.99 * old + 0.01 * new + 1e-6) * norm.scale[group].item()
        assert_allclose(y[:, columns], expected, rtol=1e-5)


def test_group_tokenizer():
    tokenizer = scrambled(GroupTokenizer([2, 3], 4, tokens=[1, 2], energy_norm=False))
    x = torch.randn(6, 5)
    first, second = tokenizer.project.layers
    expected = silu(np.hstack([linear(first, x.numpy()[:, :2]), linear(second, x.numpy()[:, 2:])]))
    assert_allclose(tokenizer([x[:, :2], x[:, 2:]]), expected.reshape(6, 3, 4), atol=1e-5)


@pytest.mark.parametrize("gates", [[], ["x"], ["q"], ["k"], ["out"], ["x", "q", "k"], ["out", "k", "q", "x"]])
def test_self_gated_attention(gates):
    module = scrambled(SelfGatedAttention(8, 2, gates))
    x = torch.randn(1, 12, 8)
    assert_allclose(module(x)[0], attention(module, x[0].numpy()), atol=1e-5)


def test_decoder():
    decoder = scrambled(PageDecoder(8, heads=2))
    x = torch.randn(1, 5, 8)
    expected = x[0].numpy()
    for block in decoder.blocks:
        expected = expected + attention(block.attention, layer_norm(block.norm, expected))
        expected = expected + feed(block.feed[1:], layer_norm(block.feed[0], expected))
    assert_allclose(decoder(x)[0], layer_norm(decoder.norm, expected), atol=1e-5)


def test_linear_mixer():
    mixer = scrambled(LinearMixer(3, 4))
    x = torch.randn(5, 3, 4)
    assert_allclose(mixer(x), linear(mixer.linear, x.numpy().reshape(5, 12)), atol=1e-5)


@pytest.mark.parametrize("unshared_tokens", [0, 3])
def test_attention_mixers(unshared_tokens):
    mixer = scrambled(AttentionMixer(4, 2, unshared_tokens))
    tokens = torch.randn(5, 3, 4)
    x = tokens.numpy()
    q, k, v = np.split(linear(mixer.qkv, layer_norm(mixer.attention_norm, x)), 3, -1)
    heads = [
        softmax(q[..., h] @ k[..., h].transpose(0, 2, 1) / np.sqrt(2)) @ v[..., h] for h in (slice(2), slice(2, 4))
    ]
    x = x + linear(mixer.out, np.concatenate(heads, -1))
    assert_allclose(mixer(tokens), (x + feed(mixer.feed, layer_norm(mixer.feed_norm, x))).mean(1), atol=1e-5)


def test_rankmixer_where_the_tokens_do_not_divide_the_width():
    mixer = scrambled(RankMixer(3, 4))
    tokens = torch.randn(5, 3, 4)
    x = np.pad(tokens.numpy(), ((0, 0), (0, 0), (0, 2)))
    mixed = np.stack([x[:, :, 2 * head : 2 * head + 2].reshape(5, 6) for head in range(3)], 1)
    x = layer_norm(mixer.mix_norm, x + mixed)
    assert_allclose(
        mixer(tokens), linear(mixer.out, layer_norm(mixer.feed_norm, x + feed(mixer.feed, x)).mean(1)), atol=1e-5
    )


def test_history_attention_ignores_padding():
    module = scrambled(HistoryAttention(4, 3))
    item = torch.randn(1, 4)
    history = torch.randn(1, 3, 4)
    real = history[0, :2].numpy()
    one_page = DeviceInputs(None, None, None, torch.tensor([0]), torch.tensor([0]), {})
    found = softmax(real @ linear(module.query, item.numpy())[0] + module.recency[:2].numpy()) @ real
    assert_allclose(
        module(item, history, torch.tensor([[True, True, False]]), one_page)[0],
        [*found, *found * item[0].numpy() * 2],
        atol=1e-5,
    )


def test_the_slot_term_stays_at_its_last_logged_value():
    logits = scrambled(PositionTerm(slots=3, targets=2))(torch.arange(6))
    assert not torch.equal(logits[1], logits[2])
    assert torch.equal(logits[2], logits[5])


def page_loss(logits, labels, weights, funnel, examination=None):
    targets = Targets(tiny.config(*([] if funnel else ["labels=[click]"])))
    theta = torch.ones_like(weights) if examination is None else examination
    return PageLoss(targets, logits.device)(logits, labels, weights, theta)


def test_funnel_and_loss():
    logits = torch.randn(1, 3, 2)
    labels = torch.tensor([[[1.0, 1], [1, 0], [0, 0]]])
    click, order_given_click = sigmoid(logits[0].numpy()).T
    predicted = np.column_stack([click, click * order_given_click])
    pointwise = -np.log([click[0], click[1], 1 - click[2], order_given_click[0], 1 - order_given_click[1]]).sum()
    listwise = -(labels[0].numpy() * np.log(predicted / predicted.mean(0))).sum()
    loss, probabilities = page_loss(logits, labels, torch.ones(1, 3), funnel=True)
    assert_allclose(probabilities[0], predicted, rtol=1e-5)
    assert loss.item() == pytest.approx(pointwise + LISTWISE * listwise, rel=1e-5)


@pytest.mark.parametrize("theta", [[1.0, 1.0, 1.0], [1.0, 0.6, 0.3]])
def test_the_true_probabilities_minimise_the_loss_under_any_position_bias(theta):
    truth = torch.tensor([0.3, 0.2, 0.05])
    theta = torch.tensor([theta])
    logits = truth.logit().requires_grad_()
    clicks = truth * theta[0]
    outcomes = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 3)
    for outcome in outcomes:
        chance = torch.where(outcome > 0, clicks, 1 - clicks).prod()
        arguments = (outcome[None, :, None], torch.ones(1, 3), False, theta)
        with patch("slaterank.training.loss.LISTWISE", 0):
            (chance * page_loss(logits[None, :, None], *arguments)[0]).backward()
    assert logits.grad.abs().max() < 1e-6


def test_the_listwise_term_has_its_minimum_at_the_true_probabilities():
    truth = torch.tensor([[[0.6], [0.3], [0.05]]])
    gradients = []
    for weight in (0, LISTWISE):
        logits = truth.logit().requires_grad_()
        with patch("slaterank.training.loss.LISTWISE", weight):
            page_loss(logits, truth, torch.ones(1, 3), funnel=False)[0].backward()
        gradients.append(logits.grad)
    assert (gradients[1] - gradients[0]).abs().max() < 1e-6


def test_the_listwise_term_raises_a_positive_and_leaves_padding_alone():
    logits = torch.tensor([[[1.0], [-0.5], [0.3], [9.0]]], requires_grad=True)
    labels = torch.tensor([[[1.0], [0.0], [0.0], [0.0]]])
    weights = torch.tensor([[1.0, 1.0, 1.0, 0.0]])
    page_loss(logits, labels, weights, funnel=False)[0].backward()
    pointwise = (logits.detach().sigmoid() - labels) * weights[..., None]
    assert logits.grad[0, 0] < pointwise[0, 0] and logits.grad[0, 3] == 0
