import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import slaterank as sr
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.protocol import SavedState
from slaterank.features.layout import Inputs, Layout
from slaterank.features.statistics import Statistics
from slaterank.nn import GroupEnergyNorm, GroupTokenizer, PageDecoder, SelfGatedAttention
from slaterank.nn.attention import page_distances
from slaterank.nn.embedder import VECTOR_COMPONENTS, Embedder
from slaterank.nn.inputs import DeviceInputs
from slaterank.nn.network import ItemStates, Network
from slaterank.nn.relations import DECAYS
from tests import tiny
from tests.nn.test_formulas import scrambled

CPU = torch.device("cpu")


def test_energy_norm_keeps_the_gradient_along_an_embedding_where_layer_norm_loses_it():
    torch.manual_seed(0)
    x = torch.randn(4, 8, requires_grad=True)
    direction = torch.randn(8)

    def along(norm):
        return (torch.autograd.grad((norm(x) @ direction).sum(), x)[0] * x).sum(1).abs()

    assert along(GroupEnergyNorm([8])).min() > 0.05
    assert along(torch.nn.LayerNorm(8)).max() < 1e-3


def test_energy_ignores_padding_moves_only_in_training_and_is_saved():
    norm = GroupEnergyNorm([3])
    x = torch.full((2, 2, 3), 2.0)
    x[1] = 1000
    norm(x, torch.tensor([[True, True], [False, False]]))
    assert_close(norm.eval()(2 * x), 2 * norm(x))
    assert norm.state_dict()["rms"].tolist() == [2]


def test_a_group_that_was_all_zero_does_not_blow_up():
    norm = GroupEnergyNorm([2, 2])
    norm(torch.tensor([[0.0, 0, 3, 3]]))
    assert_close(norm.eval()(torch.ones(1, 4)), torch.tensor([[1, 1, 1 / 3, 1 / 3]]))


@pytest.mark.parametrize("gates", [[], ["x", "q", "k", "out"]])
def test_a_later_item_changes_nothing_and_cached_equals_uncached(gates):
    decoder = scrambled(PageDecoder(8, heads=2, gates=gates))
    x = torch.randn(2, 12, 8)
    whole = decoder(x)
    cache = decoder.empty_cache(2)
    assert torch.equal(decoder(torch.cat([x[:, :5], torch.randn(2, 7, 8)], 1))[:, :5], whole[:, :5])
    for slot in range(12):
        out, entries = decoder.step(x[:, slot:], cache)
        assert_close(out[:, 0], whole[:, slot], atol=1e-5, rtol=0)
        cache = torch.cat([cache, entries[:, :1]], 1)


def test_the_public_modules_train_inside_another_model():
    tokenizer = GroupTokenizer([3, 5], 8)
    attention = SelfGatedAttention(8)
    decoder = PageDecoder(8)
    out = decoder(attention(tokenizer([torch.randn(2, 4, 3), torch.randn(2, 4, 5)]).sum(2)))
    (out * torch.randn(8)).sum().backward()
    assert all(weight.grad.abs().sum() > 0 for part in (tokenizer, attention, decoder) for weight in part.parameters())


def test_the_corrected_logit_trains_both_heads_and_the_relations(model):
    network = Network(model.internal.encoder.layout).eval()
    network.start_at(torch.zeros(2))
    states = network.encode(DeviceInputs.of(network.layout, model.internal.sample.take(np.s_[:6]), CPU))
    network.shown(ItemStates(*(part[None] for part in states))).sum().backward()
    assert network.head.weight.grad.any() and network.pointwise.out.weight.grad.any()
    assert any(weight.grad.any() for weight in network.relations.parameters())


@torch.no_grad()
def test_relations_count_the_repeats_and_average_the_numbers_above(model):
    relations = model.internal.scorer.backend.network.relations
    features = torch.zeros(1, 3, sum(relations.sizes))
    features[0, :, 0] = torch.tensor([7.0, 9, 7])
    features[0, :, relations.keys] = torch.tensor([1.0, 2, 4])
    seen = []
    hook = relations.out.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0][0].unflatten(1, (-1, 3))))
    relations(features, features, page_distances(3, features.device))
    hook.remove()
    memory = np.array(DECAYS)
    assert not seen[0][0].any() and not seen[0][1, 0].any()
    np.testing.assert_allclose(seen[0][2, 0], np.log1p(memory), rtol=1e-6)
    np.testing.assert_allclose(seen[0][2, -relations.numbers], (memory + 2) / (memory + 1), rtol=1e-6)


@pytest.mark.parametrize(("width", "share"), [(VECTOR_COMPONENTS, 1), (4 * VECTOR_COMPONENTS, 0.25)])
def test_training_hides_part_of_a_wide_vector_and_keeps_its_mean(width, share):
    torch.manual_seed(0)
    config = sr.Config(columns={"page": "page", "item": "item"}, labels=["click"], groups={"g": {"vec": "vector"}})
    config.model.derived = []
    (features := FeatureSet(config)).declared["vec"].load(SavedState({"centre": [0] * width, "scale": 1}))
    layout = Layout(config, Statistics(varying_features=["vec"]), features)
    (inputs := layout.blank(500)).dense[:] = 1
    embedder = Embedder(layout)
    gathered = embedder.gather(DeviceInputs.of(layout, inputs, CPU))
    seen = embedder(gathered, "pair")["g"]
    assert (seen[:, :-1] > 0).float().mean().item() == pytest.approx(share, abs=0.01)
    assert seen.mean().item() == pytest.approx(1, abs=0.03) and (seen[:, -1] == 1).all()
    assert (embedder.eval()(gathered, "pair")["g"] == 1).all()


@pytest.mark.parametrize("training", [False, True])
def test_the_three_shares_give_the_states_and_energy_of_the_plain_network(model, training, monkeypatch):
    monkeypatch.setattr("slaterank.nn.embedder.ID_DROPOUT", 0)
    monkeypatch.setattr("slaterank.nn.embedder.EMBEDDING_DROPOUT", 0)
    encoder = model.internal.encoder
    layout = encoder.layout
    plain_layout = copy.copy(layout)
    plain_layout.is_additive = False
    plain_layout.scopes = dict.fromkeys(layout.scopes, "pair")
    plain_layout.lookups = {
        name: plain_layout._lookup_of(field) for name, field in layout.declared.items() if field.table
    }
    plain_layout.lookups[layout.item] = layout.lookups[layout.item]
    plain_layout.lookups |= {name: own._replace(per_page=False) for name, own in layout.lookups.items() if "@" in name}
    scopes = [{scope for field, scope in layout.scopes.items() if field.group == group} for group in layout.groups]
    assert {"page"} in scopes and {"item"} in scopes and any(len(of_group) > 1 for of_group in scopes)

    pages = tiny.log(3).partition_by("page")
    inputs = Inputs.concatenate(tiny.encode(model, page.drop("time").to_dicts()).inputs for page in pages)
    shared, plain = (Network(layout).train(training) for layout in (encoder.layout, plain_layout))
    plain.load_state_dict(shared.state_dict())
    assert len(shared.layout.page_bounds(inputs)[0]) == 3
    assert_close(*(network.encode(DeviceInputs.of(network.layout, inputs, CPU)) for network in (shared, plain)))
    assert_close(shared.tokenizer.norm.rms, plain.tokenizer.norm.rms)


@torch.no_grad()
def test_attention_with_a_sink_counts_repeats_and_the_plain_one_cannot():
    torch.manual_seed(0)
    attention = SelfGatedAttention(16, 2)
    alike = torch.randn(16).expand(1, 4, 16)
    assert_close(attention(alike)[0, 0], attention(alike)[0, 3])
    attention.init_with_sink()
    torch.nn.init.eye_(attention.out.weight)
    sizes = (attention(alike) - attention.out.bias)[0].norm(dim=1).tolist()
    assert 0 == sizes[0] < sizes[1] < sizes[2] < sizes[3]
