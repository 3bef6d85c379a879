"""Whole vision and speech models. `python -m benchmarks.vision_census` runs many more of them."""

import pytest
import torch
from language_models import pretrained, transformers
from support import assert_all_same_bits, threads

import torch_reduce_ops as redux
from benchmarks.vision_census import differing_batches, outcome

timm = pytest.importorskip("timm")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("name", ["convnext_atto", "mobilevit_xxs", "resnest14d", "wav2vec2", "llava"])
def test_an_architecture_with_random_weights(device, name):
    holds, line = outcome(name, device, torch.bfloat16 if device == "cuda" else torch.float32, (2, 17))
    assert holds, line


@torch.no_grad()
def assert_holds(run, inputs):
    expected = run(inputs[:2])
    with redux.invariant(strict=True):
        assert differing_batches(run, inputs, [2, len(inputs)]) == []
        assert (run(inputs[:2]) - expected).norm() < (5e-3 if inputs.is_cuda else 1e-4) * expected.norm()


def test_resnet18_with_real_weights(device):
    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    except OSError as error:
        pytest.skip(f"its weights cannot be fetched: {str(error)[:100]}")
    assert_holds(model.eval().to(device), torch.randn(64, 3, 128, 128, device=device))


def test_whisper_tiny_with_real_weights(device):
    model = pretrained(transformers.WhisperForConditionalGeneration, "openai/whisper-tiny").to(device)
    tokens = torch.tensor([50258, 50259, 50359, 50363, 400], device=device)

    def run(features):
        return model(features, decoder_input_ids=tokens.expand(len(features), -1)).logits

    assert_holds(run, torch.randn(5, 80, 3000, device=device) / 3)


def test_the_layer_types_of_a_vision_model_are_no_risk(device):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    model = transformers.ResNetModel(config).eval().to(device)
    assert_holds(lambda images: model(images).pooler_output, torch.randn(16, 3, 32, 32, device=device))


def test_two_runs_of_training_end_with_the_same_weights(device):
    name, steps, batch, side = ("resnet50", 20, 32, 128) if device == "cuda" else ("resnet10t", 3, 4, 32)

    def train():
        torch.manual_seed(0)
        model = timm.create_model(name, num_classes=10, zero_init_last=False).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        for _ in range(steps):
            images, labels = (
                torch.randn(batch, 3, side, side, device=device),
                torch.randint(10, (batch,), device=device),
            )
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        return list(model.state_dict().values())

    runs = []
    for count in (1, 3):
        with redux.invariant(strict=True), threads(count):
            runs.append(train())
    assert all(tensor.isfinite().all() for tensor in runs[0])
    assert_all_same_bits(*runs)
