import json
from itertools import product
from random import Random

import jsonschema
import pytest
import yaml

from hs_assets.recipe import Recipe, load_recipe
from hs_assets.recipe.engines import ENGINES
from hs_assets.recipe.methods import METHODS
from hs_assets.recipe.schema import recipe_schema
from hs_assets.recipe.stages import ALL_STAGES
from hs_assets.utils.errors import UserError
from hs_assets_tests.support.tiny import ROOT

BASE = "target: {model: some/model}\ndatasets: {chat: {path: data/chat.jsonl}}\n"


def load(tmp_path, text):
    file = tmp_path / "llama-3.1.yaml"
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_recipe(file)


def test_target_and_datasets_are_enough(tmp_path):
    recipe = load(tmp_path, BASE)
    assert recipe.name == "llama-3.1"
    assert recipe.locate(recipe.datasets["chat"].path) == str(tmp_path / "data/chat.jsonl")
    assert (recipe.draft.type, recipe.tokens.max_length, recipe.target.trust_remote_code) == ("eagle3", 4096, False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(tmp_path, encoding):
    assert load(tmp_path, BASE.replace("\n", "\r\n").encode(encoding)) == load(tmp_path, BASE)


def test_values_as_people_type_them(tmp_path):
    recipe = load(tmp_path, BASE + "tokens:\nstates: {layers: '8, 2,5', codec: BF16}\ndraft: {learning_rate: 1e-4}")
    assert (recipe.states.layers, recipe.states.codec, recipe.draft.learning_rate) == ([2, 5, 8], "bf16", 1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "draft: {epoch: 2}", "unknown key 'draft.epoch'. Did you mean 'epochs'?"),
        (BASE.replace("path", "pth"), "unknown key 'datasets.chat.pth'. Did you mean 'path'?"),
        (BASE.replace("datasets", "dataset"), "unknown key 'dataset'. Did you mean 'datasets'?"),
        (BASE.replace("l}}", "l, columns: {usr: Q}}}"), "Did you mean 'user'?"),
        (BASE + "release: {webhook:https://host/secret}", "put a space after 'release.webhook:'."),
        (BASE + "draft: {window: 64}", "unknown key 'draft.window'. Did you mean 'sliding_window'?"),
        (BASE + "draft: {sliding_window: 8}", "'draft.sliding_window' cannot be 8. Write at least 32, or 0"),
        (BASE + "epochs: 2", "unknown key 'epochs'. Did you mean 'draft.epochs'?"),
        (BASE + "tokens: {limit: 2}", "Did you mean 'datasets.NAME.limit'?"),
        (BASE.replace("{chat: {path: data/chat.jsonl}}", "{path: a}"), "each dataset needs a name"),
        (BASE.replace("{chat: {path: data/chat.jsonl}}", "[{path: a}]"), "each dataset needs a name"),
        (BASE + "draft: {depth: 2}", "in 'draft', write 'depth' only with the type dflash, dspark, dflash2 or dspine."),
        ("target: {model: m}", "'datasets' is missing"),
        (BASE.replace("{model: some/model}", "some/model"), "'target' must hold keys, such as {model: ...}"),
        (BASE + "draft: {epochs: 0}", "'draft.epochs' cannot be 0"),
        (BASE + "evaluation: {prompts: {pth: a}}", "unknown key 'evaluation.prompts.pth'. Did you mean 'path'?"),
        (BASE + "evaluation: {concurrency: [0]}", "'evaluation.concurrency.0' cannot be 0"),
        (BASE + "answers: {url: 'localhost:8000'}", "Write a URL such as"),
        (BASE + "answers: true", "'answers' must hold keys, such as {regenerate: ...}"),
        (BASE + "states: {layers: [1, x]}", "Write eagle, dflash or a list"),
        (BASE + "draft: {epochs: 1}\ndraft: {seed: 2}", "line 4 is not valid YAML: 'draft' is given twice"),
        (BASE + "draft: {epochs: 1", "is not valid YAML"),
        (BASE + "draft: !!python/object/apply:os.getcwd []", "is not valid YAML"),
        ("a: &a [*a]", "aliases expand"),
        (BASE + "draft: {epochs: !!int three}", "line 3 is not valid YAML: a value is no valid int"),
        (BASE + "draft: {seed: 0x_}", "line 3 is not valid YAML: a value is no valid int"),
        (BASE + "draft: {seed: 0x" + "f" * 5000 + "}", "a number has over 100 digits"),
        (BASE + 'draft: {start: "\\UFFFFFFFF"}', "line 3 is not valid YAML: an escape or a number in it"),
        (BASE + 'draft: {start: "a\\0"}', "line 3 is not valid YAML: a text holds the character"),
        (BASE + "? [a]\n: b", "a key is a list or a mapping"),
        (f"```yaml\n{BASE}```", "Remove the lines of the Markdown fence."),
        (BASE + "draft:\n\tepochs: 1", "Indent with spaces"),
        (BASE + "draft:\n  epochs:\xa01\n  seed: 2", "no-break spaces"),
        ("[" * 5000, "nested too deeply"),
        ("", "is not a recipe"),
    ],
    ids=lambda value: value[-24:],
)
def test_mistakes_name_the_key_and_the_fix(tmp_path, text, message):
    with pytest.raises(UserError, match=r"llama-3\.1\.yaml") as raised:
        load(tmp_path, text)
    assert message in str(raised.value)


UNUSED = {
    "evaluation.prompts.weight": "evaluation: {prompts: {path: a, weight: 2}}",
    "evaluation.prompts.chunk_rows": "evaluation: {prompts: {path: a, chunk_rows: 2}}",
    "evaluation.prompts.skip_chunks": "evaluation: {prompts: {path: a, skip_chunks: 0}}",
    "evaluation.prompts.max_lost": "evaluation: {prompts: {path: a, max_lost: 1}}",
    "evaluation.concurrency": "evaluation: {serve: false, concurrency: 4}",
    "evaluation.draft_lengths": "evaluation: {serve: false, draft_lengths: 4}",
    "states.codec": "states: {keep: false, codec: int8}",
    "states.gpus": "states: {gpus: [1]}",
    "states.buffer_gib": "states: {keep: true, buffer_gib: 1}",
    "answers.url": "answers: {url: 'http://127.0.0.1:1'}",
    "answers.engine": "answers: {regenerate: true, url: 'http://127.0.0.1:1', engine: torch}",
    "answers.engine_args": "answers: {regenerate: true, engine: torch, engine_args: {seed: 1}}",
    "answers.api": "answers: {regenerate: true, api: chat}",
    "answers.wait_seconds": "answers: {regenerate: true, wait_seconds: 1}",
    "release.private": "release: {private: false}",
}


@pytest.mark.parametrize("key", UNUSED)
def test_a_key_without_effect_is_refused_in_a_file_and_loads_from_a_record(tmp_path, key):
    with pytest.raises(UserError, match=f"yaml: '{key}' has no effect .* Remove the key\\.$"):
        load(tmp_path, BASE + UNUSED[key])
    recipe = Recipe(file=tmp_path / "a.yaml", **yaml.safe_load(BASE + UNUSED[key]))
    section = key.partition(".")[0]
    assert getattr(Recipe.model_validate_json(recipe.model_dump_json()), section) == getattr(recipe, section)


def test_all_keys_without_effect_are_named_at_once(tmp_path):
    with pytest.raises(UserError, match=r"'states\.gpus' has no .* 'release\.private' has no .* Remove these keys"):
        load(tmp_path, BASE + "states: {gpus: [1]}\nrelease: {private: false}")


@pytest.mark.parametrize(
    "text",
    [
        "states: {keep: false, codec: BF16, gpus: [1], buffer_gib: 1}",
        "states: {gpus: null, buffer_gib: 4, engine: torch, engine_args: {seed: 1}}",
        "answers: {regenerate: false, temperature: 0, api: chat}",
        "answers: {regenerate: true, model: name, temperature: 0, top_p: 0.5}",
        "evaluation: {serve: false, concurrency: [], prompts: {path: a, weight: 1, max_dropped: 1}}",
        "release: {push: a/b, private: false}",
    ],
)
def test_keys_that_count_or_mislead_nobody_are_accepted(tmp_path, text):
    assert load(tmp_path, BASE + text).datasets


def test_no_odd_value_or_key_ends_in_a_traceback(tmp_path):
    tags = ["", "!!int ", "!!float ", "!!bool ", "!!null ", "!!binary ", "!!timestamp ", "!!set ", "!!omap ", "!!map "]
    values = ["three", "''", "0x_", "0b_", "1:_", "._", ".nan", "=", "<<", "[a]", "{a: b}", "{1: 2}", '"\\ud800"', "1"]
    places = ["@", "@: 1", "draft: @", "draft: {@: 1}", "draft: {seed: @}", "states: {layers: @}", "<<: @"]
    places += ["states: {engine_args: {a: @}}", "evaluation: {prompts: @}", "cluster: {gpus: @}", "draft: {norms: @}"]
    refused = 0
    for tag, value, place in Random(0).sample(list(product(tags, values, places)), 200):
        try:
            load(tmp_path, BASE + place.replace("@", tag + value))
        except UserError:
            refused += 1
    assert refused > 130


@pytest.mark.parametrize("file", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda file: file.name)
def test_shipped_recipes_load(file):
    assert load_recipe(file).datasets
    SCHEMA.validate(yaml.safe_load(file.read_text()))


SCHEMA = jsonschema.Draft202012Validator(json.loads(recipe_schema()))


@pytest.mark.parametrize(
    "text",
    [
        "tokens:",
        "states: {layers: '8, 2,5', codec: BF16}",
        "states: {layers: 3, engine: vLLM}",
        "states: {layers: DFlash}",
        "draft: {norms: fc_norm, type: EAGLE3}",
        "evaluation: {prompts: a.jsonl, concurrency: 4, draft_lengths: 2}",
        "evaluation: {prompts: {path: 2024, limit: 1}, concurrency: []}",
        "cluster: {gpus: 1, memory: 64Gi, cpus: 0.5, node_selector: {zone: a}, tolerations: [{key: k}]}",
        "cluster: {gpus: {draft: 8}, node_selector: {draft: {zone: a}}, tolerations: {draft: [{key: k}]}}",
    ],
)
def test_the_schema_takes_what_a_recipe_takes(tmp_path, text):
    load(tmp_path, BASE + text)
    SCHEMA.validate(yaml.safe_load(BASE + text))


@pytest.mark.parametrize(
    ("text", "choices"),
    [
        ("draft: {type: @}", METHODS),
        ("states: {engine: @}", ENGINES),
        ("answers: {regenerate: true, engine: @}", ENGINES),
        ("cluster: {cpus: {@: 1}}", ALL_STAGES),
    ],
)
def test_every_entry_of_a_table_is_accepted_and_offered(tmp_path, text, choices):
    with pytest.raises(UserError) as raised:
        load(tmp_path, BASE + text.replace("@", "xyz"))
    for choice in choices:
        assert choice in str(raised.value).partition("xyz")[2]
        load(tmp_path, BASE + text.replace("@", choice))
        SCHEMA.validate(yaml.safe_load(BASE + text.replace("@", choice)))


@pytest.mark.parametrize(
    "text",
    [
        "drafts: {}",
        "draft: {epoch: 2}",
        "draft: {epochs: 0}",
        "draft: {type: medusa}",
        "states: {layers: top}",
        "evaluation: {concurrency: 0}",
        "evaluation: {draft_lengths: []}",
        "evaluation: {prompts: {pth: a}}",
        "cluster: {gpus: many}",
    ],
)
def test_the_schema_refuses_what_a_recipe_refuses(tmp_path, text):
    with pytest.raises(UserError):
        load(tmp_path, BASE + text)
    assert not SCHEMA.is_valid(yaml.safe_load(BASE + text))


@pytest.mark.parametrize("url", ["ftp://me:hunter2@files.example/a.jsonl", "https://files.example/a.json?sig=hunter2"])
def test_a_dataset_path_with_a_secret_is_refused_and_not_shown(tmp_path, url):
    with pytest.raises(UserError, match="credentials in the environment") as raised:
        load(tmp_path, BASE.replace("data/chat.jsonl", repr(url)))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "states: {engine_args: hunter2}",
        "states: {engine_args: {hf_token: !!binary hunter22}}",
        "draft: {depth: 2, start: hunter2}",
        "states: [{engine_args: {hf_token: hunter2}}]",
        "evaluation: {engine_args: [hunter2]}",
    ],
)
def test_a_value_that_may_hold_a_token_is_not_shown(tmp_path, text):
    with pytest.raises(UserError, match=r"cannot be that|must hold keys|in 'draft', write") as raised:
        load(tmp_path, BASE + text)
    assert "hunter2" not in str(raised.value)
