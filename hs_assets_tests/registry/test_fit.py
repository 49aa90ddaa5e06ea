import json
import shutil

import pytest

from hs_assets_tests.support import tiny


@pytest.mark.parametrize("same_vocabulary", [True, False])
def test_a_draft_fits_a_fine_tune_that_keeps_its_vocabulary(project, target, same_vocabulary):
    model = shutil.copytree(target, project.folder / "model")
    project.data(tiny.sums(0, 8))
    project.recipe(target={"model": str(model)})
    version = project.tokenize().version()

    tiny.make_model(seed=1).save_pretrained(model)
    (model / "generation_config.json").write_text('{"eos_token_id": 2, "do_sample": true, "temperature": 0.6}')
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    if not same_vocabulary:
        ids = tokenizer["model"]["vocab"]
        ids["a"], ids["b"] = ids["b"], ids["a"]
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    pipeline = project.pipeline()
    assert pipeline.target.pin.tokenizer != version.inputs.tokens.tokenizer
    expected = None if same_vocabulary else "it was made for a target with other weights and another tokenizer"
    assert pipeline.misfit(version) == expected
