from hs_assets.store.specs import TokenSpec

SPEC = TokenSpec(tokenizer="", chat_template=None, template_options={}, today="2026-01-01", max_length=64)
