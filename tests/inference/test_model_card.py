import huggingface_hub
import pytest
from markdown_it import MarkdownIt

from hopejax.analysis import load_model
from hopejax.inference.model_card import format_model_card
from hopejax.runs.metadata import PretrainedInfo
from tests.helpers.paths import FIXTURES_DIRECTORY


@pytest.fixture
def model():
    return load_model(FIXTURES_DIRECTORY / "runs/format_9")


def test_format_model_card_with_markup_in_names_keeps_them_literal(model):
    model.class_names = ("```\n# <script>", "[a](b) | *c*", "---\udce9")
    descriptions = {model.class_names[1]: "\r```"}
    model.pretrained = PretrainedInfo("a: [b\n---\n<i>", "c" * 40, "x\ngated: true", descriptions)
    model.metadata = model.metadata._replace(
        class_names=model.class_names, pretrained=model.pretrained
    )
    card = huggingface_hub.ModelCard(format_model_card(model).encode().decode())
    assert card.data.to_dict() == {
        "base_model": model.pretrained.name,
        "library_name": "hopejax",
        "license": "other",
        "pipeline_tag": "image-classification",
    }
    blocks = [token.content for token in MarkdownIt().parse(card.text) if token.info == "text"]
    assert [block.splitlines() for block in blocks] == [
        [r"source:   a: [b\n---\n<i>", f"revision: {'c' * 40}", r"license:  x\ngated: true"],
        [r"0    ```\n# <script>", r"1    [a](b) | *c* (\r```)", r"2    ---\udce9"],
    ]


def test_format_model_card_with_local_checkpoint_has_license_and_no_base_model(model):
    model.pretrained = PretrainedInfo("weights.safetensors", "", "Apache-2.0")
    metadata = huggingface_hub.ModelCard(format_model_card(model)).data
    assert (metadata.license, metadata.base_model) == ("apache-2.0", None)


def test_format_model_card_reports_only_the_error_of_the_exported_weights(model):
    model.history[-1] |= {"test_error": 12.5, "test_count": 1600}
    model.config.update(dataset="cifar10", validation=0.1, epochs=3)
    card = format_model_card(model)
    assert "error is 12.50% on 1,600 validation images of cifar10, after epoch 1 of 3. If" in card
    model.step += 1
    assert "has not been recorded" in format_model_card(model)


def test_format_model_card_with_run_format_3_omits_its_unreliable_dataset_name():
    model = load_model(FIXTURES_DIRECTORY / "runs/format_3")
    assert model.config.dataset == "cifar10"
    assert "30.77% on 13 test images, after epoch 2" in format_model_card(model)
