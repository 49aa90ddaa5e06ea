"""Writes the whole model that an adapter and its base make together, so that every engine loads it like any other."""

import shutil
from pathlib import Path
from typing import Any

from hs_assets.target.files import ADAPTER_CONFIG, SMALL_FILES, TOKENIZER_FILES, file_names
from hs_assets.utils.errors import UserError, first_line

NOT_OF_A_TOKENIZER = ("generation_config.json", "*.py")  # though they count towards its fingerprint


def copy_small_files(base: Path, adapter: Path | None, out: Path) -> None:
    """Copy the base's config and tokenizer. Given an `adapter` with a tokenizer, that replaces the base's."""
    tokenizer_files = [pattern for pattern in TOKENIZER_FILES if pattern not in NOT_OF_A_TOKENIZER]
    other_files = [pattern for pattern in SMALL_FILES if pattern not in (*tokenizer_files, ADAPTER_CONFIG)]
    for folder, patterns in ((base, other_files), (adapter or base, tokenizer_files)):
        for name in file_names(folder, patterns):
            (out / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, out / name)


def save_merged(base: Any, adapter: Path, name: str, out: Path) -> None:
    """Merge the adapter in a folder into a loaded model, and save its weights. `name` is the adapter's, for errors."""
    from peft import PeftModel

    if getattr(base.config, "quantization_config", None):
        raise UserError(f"The base of {name} is quantized, so nothing merges into it. Set target.base to the original.")
    try:
        # Unless it is strict, peft leaves out the tensors for which the base has no layer.
        adapted = PeftModel.from_pretrained(base, adapter, torch_device="cpu", strict_adapter_check="error")
        merged = adapted.merge_and_unload(safe_merge=True)
    except Exception as error:  # peft has no error type of its own
        raise UserError(
            f"The adapter {name} does not fit its base: {first_line(error)} Set target.base to the model that it was "
            "trained on. If it adds tokens, merge it with peft's `merge_and_unload`, and name the result."
        ) from None
    merged.can_generate = lambda: False  # so that the base's generation_config.json stays as it was copied
    merged.save_pretrained(out)
