import pytest

from hopejax.config import validate_config
from hopejax.config.transformer import TransformerConfig, parse_transformer
from hopejax.errors import HopejaxError


def test_validate_config_with_transformer_gives_canonical_form_that_parses_again():
    text = "heads:6, depth:12 features:384+epsilon:1e-12+layer_scale:true"
    canonical = validate_config({"transformer": text}).transformer
    assert canonical == "features:384+heads:6+layer_scale:true+epsilon:1e-12"
    expected = TransformerConfig(features=384, heads=6, layer_scale=True, epsilon=1e-12)
    assert parse_transformer(canonical) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("width:8", "distinct keys among patch_size, .* got 'width:8'"),
        ("depth:2+depth:3", "distinct keys"),
        ("depth:1.5", r"depth in config.transformer must be an integer in \(0, 128\], got '1.5'"),
        ("epsilon:nan", "epsilon .* must be a number"),
        ("antialias:no", "antialias .* must be one of true, false, got 'no'"),
        ("heads:5", "must be a divisor of features=768, got 5"),
        ("pooling:two_tokens", "tokens .* must be >= 2"),
    ],
)
def test_parse_transformer_with_invalid_entry_raises_naming_it(text, message):
    with pytest.raises(HopejaxError, match=message):
        parse_transformer(text)
