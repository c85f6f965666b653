import pytest

from lungfish.cli.flags import Flags
from lungfish.errors import StartupError
from lungfish.models.catalogue import CPU_DEFAULTS, GPU_DEFAULTS, Catalogue
from lungfish.models.weights import Folder, Repo, is_repo_id

# Every key of version 1. Files like this one must open for ever, so add to it but never change it.
EVERY_KEY = """\
version = 1

[serve]
model = "coder"

[models.coder]
weights = ["org/coder-8bit", "~/my models/coder 4bit"]
min_context = 32768
context = 100_000
adapter = "adapters/café"
kv_bits = 8
aliases = ["sonnet"]
trust_remote_code = true

[models.coder.sampling]
temperature = 1
top_p = 0.9
top_k = 20
min_p = 0.05
repetition_penalty = 1.1
presence_penalty = 0.5
frequency_penalty = -0.5
logit_bias = { 42 = -100 }

[models.coder.thinking]
budgets = { low = 256 }
follow_up_share = 0.25
template_arguments = { preserve_thinking = true }
effort_variable = "reasoning_effort"
effort_values = { max = "high" }

[models."v1.5"]
path = "/srv/models/v1.5"
"""


def read(home, content):
    (home / "models.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Catalogue.read(home)


@pytest.mark.parametrize(
    ("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16"), ("\r", "utf-8")]
)
def test_every_key_reaches_the_model_however_the_file_was_saved(tmp_path, monkeypatch, newline, encoding):
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    catalogue = read(tmp_path, EVERY_KEY.replace("\n", newline).encode(encoding))

    model = catalogue.get("Sonnet")
    assert model.weights == (Repo("org/coder-8bit"), Folder(tmp_path / "me/my models/coder 4bit"))
    assert model.table.min_context == 32768
    assert model.spec("coder", tmp_path, tmp_path).model_dump(exclude={"stamp", "draft"}) == {
        "name": "coder",
        "path": tmp_path,
        "task": "chat",
        "adapter": tmp_path / "adapters/café",
        "chat_template": None,
        "kv_bits": 8,
        "context": 100_000,
        "aliases": ("sonnet",),
        "trust_remote_code": True,
        "sampling": {
            "temperature": 1,
            "top_p": 0.9,
            "top_k": 20,
            "min_p": 0.05,
            "repetition_penalty": 1.1,
            "presence_penalty": 0.5,
            "frequency_penalty": -0.5,
            "logit_bias": {42: -100},
        },
        "thinking": {
            "enabled": None,
            "budgets": {"low": 256},
            "follow_up_share": 0.25,
            "template_arguments": {"preserve_thinking": True},
            "effort_variable": "reasoning_effort",
            "effort_values": {"max": "high"},
        },
    }
    assert str(catalogue.get("v1.5").weights[0]) == "/srv/models/v1.5"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("[models.a]\nwieghts = 'o/n'", "models.a.wieghts is not a key. Did you mean weights?"),
        ('[models."café"]\ncontext = "é"', 'models."café".context is "é".'),
        ("[models.a]\nkv-bits = 8", "Did you mean kv_bits?"),
        ("[models.a]\ncolour = 8", "models.a.colour is not a key. Choose from path, weights"),
        ("[models.a]\ntemperature = 1", "It belongs under [models.a.sampling]."),
        ("[models.a.sampling]\ncontext = 9", "It belongs under [models.a]."),
        ("[models.a.sampling.extra]\nb = 1", "models.a.sampling.extra is not a key."),
        ("[model.a]\npath = 'x'", "model is not a key. Did you mean models?"),
        ("[coder]\npath = 'x'", "Write a model's heading as [models.coder]."),
        ("[models.qwen3.5-9b]\npath = 'x'", 'needs quotes: [models."qwen3.5-9b"].'),
        ("[[models]]\nname = 'a'", "models must be a table, under a heading like [models.NAME]."),
        ("[models]\na = 'o/n'", "models.a must be a table. Write [models.a]"),
        ("[models.a]\nkv_bits = 5", "models.a.kv_bits is 5. It should be 4, 8 or 16."),
        ("[models.a]\ncontext = '4096'", "Leave the quotes out."),
        ("[models.a]\ncontext = '32kb'", 'like 32768 or "32k"'),
        ("[models.a]\ncontext = 32k", 'Put it in quotes: "32k"'),
        ("[models.a]\nthinking = 'off'", 'thinking is "off". Write true or false'),
        ("[models.a]\nchat_template = '''{{ a }}\n'''", "Save that in a file"),
        ("[models.a]\ncontext = true", "models.a.context is true."),
        ("[models.a]\nweights = []", "models.a.weights is []."),
        ("[models.a.sampling]\ntemperature = nan", "models.a.sampling.temperature is NaN."),
        ("[models.a.thinking]\nbudgets = { hihg = 1 }", "budgets.hihg is not an effort. Did you mean high?"),
        ("[models.a]\npath = ~/models", 'line 2, column 8): `path = ~/models`. Write key = "text" in quotes'),
        ("[models.a]\npath = “x”", "Use straight quotes"),
        ('[models.a]\npath = "~/my\\ models"', "Spaces need no backslash"),
        ('[models.a]\npath = "a\\u0000"', "models.a.path holds a control character."),
        ("[models.a]\npath = 'x'\n[models.a]\n", "It is set twice"),
        ("[models.a]\ncontext = 9", "models.a has no weights."),
        ("[models.a]\npath = 'x'\nweights = 'o/n'", "both path and weights"),
        ("[models.a]\npath = 'x'\n[models.b]\npath = 'y'\naliases = 'A'", "models.b and a both answer to A."),
        ("```toml\n[models.a]", "Delete the lines of backticks"),
        ("[models.a]\nadapter = ''", "models.a.adapter is empty."),
        ("version = 2\nnew = 1", "Upgrade Lungfish."),
        (b"\n# caf\xe9", "Line 2 is not UTF-8."),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * 2**21, "over 1 MiB", id="large"),
    ],
)
def test_a_mistake_is_named_with_what_to_do(tmp_path, content, expected):
    with pytest.raises(StartupError) as raised:
        read(tmp_path, content)
    assert str(raised.value).startswith(str(tmp_path / "models.toml"))
    assert expected in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(("text", "tokens"), [("32k", 32768), (" 128 K", 131072), ("1.5k", 1536), ("1M", 2**20)])
def test_a_context_may_be_written_in_k_here_and_in_the_flag(tmp_path, text, tokens):
    table = read(tmp_path, f'[models."o/n"]\ncontext = "{text}"\nmin_context = "{text}"').get("o/n").table
    flag = Flags.parse(["--context", text, "--home", str(tmp_path)]).context
    assert table.context == table.min_context == flag == tokens


@pytest.mark.parametrize("key", ["thinking", "thinking.enabled"])
def test_the_thinking_switch_and_the_template_reach_the_model(tmp_path, key):
    model = read(tmp_path, f'[models."o/n"]\n{key} = false\nchat_template = "fixed.jinja"').get("o/n")
    spec = model.spec("m", tmp_path, tmp_path)
    assert (spec.thinking.enabled, spec.chat_template) == (False, tmp_path / "fixed.jinja")


def test_the_users_entry_replaces_the_built_in_one(tmp_path):
    catalogue = read(tmp_path, '[models."qwen3.5-9b"]\nweights = "me/mine"')
    assert catalogue.get("Qwen3.5-9B").weights == (Repo("me/mine"),)
    assert [model.name.lower() for model in catalogue.models].count("qwen3.5-9b") == 1


def test_an_entry_without_weights_takes_them_from_its_name(tmp_path):
    catalogue = read(tmp_path, '[models."Qwen3-0.6B"]\nkv_bits = 8\n[models."org/name"]\nkv_bits = 8')
    assert catalogue.get("Qwen3-0.6B").weights == (Repo("mlx-community/Qwen3-0.6B-4bit"),)
    assert catalogue.get("org/name").weights == (Repo("org/name"),)


def test_a_hub_page_may_stand_for_its_id(tmp_path):
    assert read(tmp_path, '[models.a]\nweights = "https://huggingface.co/o/n"').get("a").weights == (Repo("o/n"),)


def test_the_built_in_catalogue_holds_the_defaults_and_only_hub_ids(tmp_path):
    catalogue = Catalogue.read(tmp_path)
    assert all(catalogue.get(name) for name in CPU_DEFAULTS + GPU_DEFAULTS)
    assert all(model.weights and all(is_repo_id(repo.id) for repo in model.weights) for model in catalogue.models)
