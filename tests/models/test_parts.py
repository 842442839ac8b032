"""A split model computes the same outputs and gradients as the unsplit model."""

import copy

import pytest
import tiny
import torch

from splitaudit import InputError
from splitaudit.corpus.documents import Document
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models.parity import check_parity
from splitaudit.models.parts import ClientModel, ClientPrefix, ServerModel, find_blocks
from splitaudit.runtime.batch import Batch
from splitaudit.runtime.client import Client, compute_token_losses
from splitaudit.runtime.connection import Connection, LocalLink
from splitaudit.runtime.optimizer import STATE_FIELDS, PartOptimizer
from splitaudit.runtime.protocol import Open, TrainingConfig
from splitaudit.runtime.replicas import Replicas
from splitaudit.runtime.server import Server

DOCUMENTS = [Document(tuple(tiny.draw_token_ids(length, seed=length).tolist())) for length in (16, 9, 3)]


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("server_block_range", [range(0, 4), range(1, 3), range(3, 4)], ids=str)
def test_loss_and_gradients_equal_the_unsplit_model(family, server_block_range):
    unsplit_model = tiny.build_model(family)
    batch = Batch.from_documents(DOCUMENTS, "cpu")
    split_model = copy.deepcopy(unsplit_model)
    check_parity(split_model, server_block_range)
    inputs = {"input_ids": batch.input_ids, "attention_mask": batch.mask.long(), "labels": batch.labels}
    expected = unsplit_model(**inputs).loss
    expected.backward()

    server_model = ServerModel(split_model, server_block_range)
    client_model = ClientModel(split_model, server_block_range)
    client_model.head.max_rows_per_call = 20
    final_hidden = client_model(lambda hidden: server_model(hidden, attention_mask=batch.mask.long()), **inputs)
    loss = compute_token_losses(client_model.head, final_hidden, batch.targets).sum() / (batch.targets >= 0).sum()
    loss.backward()

    torch.testing.assert_close(loss, expected)
    for parameter, expected_parameter in zip(split_model.parameters(), unsplit_model.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, expected_parameter.grad)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("server_block_range", [range(0, 2), range(1, 4)], ids=str)
def test_cached_generation_equals_transformers_generate(family, server_block_range):
    model = tiny.build_model(family)
    server = Server(model, server_block_range)
    servers = Replicas([Connection(LocalLink(server), server.hello)])
    servers.send_request(Open(mode="inference", plan=TrainingConfig()))
    client = Client(
        ClientModel(model, server_block_range), servers, DefensePipeline(), TrainingConfig(), SecureGenerator()
    )

    answers = client.generate(Batch.from_documents(DOCUMENTS, "cpu", side="left"), 8)

    for document, answer in zip(DOCUMENTS, answers, strict=True):
        input_ids = torch.tensor([document.tokens])
        expected = model.generate(
            input_ids, attention_mask=torch.ones_like(input_ids), max_new_tokens=8, do_sample=False
        )
        assert answer == [token for token in expected[0, input_ids.shape[1] :].tolist() if token != 256]


def test_server_response_precedes_final_norm():
    model = tiny.build_model()
    input_ids = tiny.draw_token_ids(1, 8)
    block_outputs = []
    with find_blocks(model)[-1].register_forward_hook(lambda *call: block_outputs.append(call[2])):
        normalized = model.base_model(input_ids).last_hidden_state
    response = ServerModel(model, range(2, 4))(ClientPrefix(model, 2)(input_ids=input_ids))
    torch.testing.assert_close(response, block_outputs[0])
    assert not torch.allclose(response, normalized, atol=0.1)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_client_and_server_hold_only_their_blocks(family):
    model = tiny.build_model(family)
    server_block_range = range(1, 3)
    blocks = find_blocks(model)
    all_parameters = set(model.parameters())
    server_block_parameters = set(blocks[1:3].parameters())
    assert set(ClientModel(model, server_block_range).parameters()) == all_parameters - server_block_parameters
    server_parameters = set(ServerModel(model, server_block_range).parameters())
    assert server_block_parameters <= server_parameters
    assert not server_parameters & {*blocks[0].parameters(), *blocks[3].parameters()}
    assert all(len(weights) != tiny.VOCABULARY for weights in server_parameters)


def test_check_parity_rejects_blocks_that_share_more_than_the_hidden_state():
    model = tiny.build_model()
    blocks = find_blocks(model)
    # Add a skip connection from block 0 to block 2, which the copied blocks of the split model lack.
    blocks[0].register_forward_hook(lambda block, args, output: setattr(block, "skip", output))
    blocks[2].register_forward_hook(lambda block, args, output: output + blocks[0].skip * (block is blocks[2]))
    with pytest.raises(InputError, match="different outputs"):
        check_parity(model, range(1, 3))


@pytest.mark.parametrize("family", tiny.MULTIMODAL_FAMILIES)
def test_find_blocks_skips_a_vision_tower_of_equal_depth(family):
    model = tiny.build_multimodal_model(family)
    assert "DecoderLayer" in type(find_blocks(model)[0]).__name__


def test_lora_adapts_no_layer_of_a_vision_tower():
    client_model = ClientModel(tiny.build_multimodal_model("gemma3"), range(1, 3))
    weight_names = PartOptimizer(client_model, TrainingConfig(tune="lora")).weights
    assert weight_names
    assert all(".language_model." in name for name in weight_names)


def apply_constant_gradient(optimizer, step_count):
    for _ in range(step_count):
        for weights in optimizer.weights.values():
            # The square of this gradient underflows in float16.
            weights.grad = torch.full_like(weights, 2**-14)
        optimizer.step()


@pytest.mark.parametrize("tune", ["all", "server"])
def test_float16_updates_equal_rounded_float32_updates(tune):
    config = TrainingConfig(tune=tune, learning_rate=1e-5)
    optimizer = PartOptimizer(ServerModel(tiny.build_model().half(), range(1, 2)), config)
    reference = PartOptimizer(ServerModel(tiny.build_model().half().float(), range(1, 2)), config)
    apply_constant_gradient(optimizer, 40)
    apply_constant_gradient(reference, 40)
    for name, weights in optimizer.weights.items():
        assert torch.equal(weights, reference.weights[name].half())


def test_float16_training_continues_from_restored_state():
    config = TrainingConfig(tune="all", learning_rate=1e-2)
    original = PartOptimizer(ServerModel(tiny.build_model(seed=0).half(), range(1, 2)), config)
    restored = PartOptimizer(ServerModel(tiny.build_model(seed=1).half(), range(1, 2)), config)
    apply_constant_gradient(original, 2)
    for name in original.weights:
        for field in reversed(STATE_FIELDS):
            restored.get_state(name, field).copy_(original.get_state(name, field))
    apply_constant_gradient(original, 2)
    apply_constant_gradient(restored, 2)
    torch.testing.assert_close(restored.weights, original.weights, atol=1e-4, rtol=1e-3)
