"""vLLM brings mistral-common, which changes the tokenizer that transformers chooses."""

from hs_assets_tests.tokens.test_tokenizers import (
    test_a_mistral_target_keeps_its_template_and_splits_text_as_it_is_served,  # noqa: F401
)
