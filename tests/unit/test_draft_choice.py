"""Which drafter a model gets, and how it gets here."""

import json

import pytest
from huggingface_hub import constants

from lungfish.errors import StartupError
from lungfish.models import lookup, served
from lungfish.models.drafts import check_draft
from lungfish.models.machine import Machine
from lungfish.models.resolve import Resolver
from lungfish.settings import DraftSpec, ModelSpec, Settings
from tests.support.cli import complaint, lungfish
from tests.support.heads import checkpoint_files, folder_of, head_files
from tests.support.hub import Hub, model_folder

MIB = 2**20
WEIGHTS, HEAD = "mlx-community/Qwen3.5-4B-MLX-4bit", "mlx-community/Qwen3.5-4B-MTP-4bit"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf/hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folder_of(tmp_path / "home", {})


def cached(home, repo, files):
    return folder_of(home.parent / f"hf/hub/models--{repo.replace('/', '--')}/snapshots/c0ffee", files)


def resolve(home, name, machine=None, **overrides):
    warnings = []
    return Resolver(home, machine or Machine(None), warnings.append).resolve(name, overrides, None), warnings


def on_demand(home, name, **settings):
    return lookup(name, Settings(model=ModelSpec(name="default", path=home), home=home, **settings))


@pytest.mark.parametrize("name", ["qwen3.5-4b", WEIGHTS, "mine"])
def test_a_built_in_head_goes_with_its_weights_under_any_name(home, name):
    (home / "models.toml").write_text(f'[models."Qwen3.5-4B"]\nkv_bits = 8\n[models.mine]\nweights = "{WEIGHTS}"')
    cached(home, WEIGHTS, checkpoint_files("mtp.fc"))
    head = DraftSpec(name=HEAD, path=cached(home, HEAD, head_files()), required=False)
    assert resolve(home, name)[0].draft == on_demand(home, "mine").draft == head
    assert resolve(home, name, draft="None")[0].draft is None


def test_other_weights_under_a_built_in_name_get_only_the_head_that_they_hold(home):
    (home / "models.toml").write_text('[models."Qwen3.5-4B"]\npath = "own"')
    cached(home, HEAD, head_files())
    index = json.dumps({"weight_map": {"mtp.fc": "model.safetensors"}}).encode()
    own = folder_of(home / "own", checkpoint_files() | {"model.safetensors.index.json": index})
    assert on_demand(home, "Qwen3.5-4B").draft is None
    folder_of(own, checkpoint_files("mtp.fc"))
    draft = on_demand(home, "Qwen3.5-4B").draft
    assert (draft.path, draft.required) == (own, False)
    assert on_demand(home, "Qwen3.5-4B", speculation=False).draft is None


def test_a_drafter_is_a_name_or_a_folder_of_the_home_and_a_flags_is_of_the_working_folder(home, monkeypatch):
    (home / "models.toml").write_text(
        '[models.m]\npath = "big"\ndraft = "small"\n[models.head]\npath = "apart"\naliases = "mtp"'
    )
    monkeypatch.chdir(home.parent)
    for folder in (home / "big", home / "small", home.parent / "small"):
        folder_of(folder, checkpoint_files())
    folder_of(home / "apart", head_files())
    assert resolve(home, "m")[0].draft == on_demand(home, "m").draft == DraftSpec(name="small", path=home / "small")
    assert resolve(home, "m", draft="small")[0].draft.path == home.parent / "small"
    assert resolve(home, "m", draft="MTP")[0].draft == DraftSpec(name="MTP", path=home / "apart")
    with pytest.raises(StartupError, match=r"drafter haed cannot be used.* Did you mean head\?"):
        resolve(home, "m", draft="haed")
    with pytest.raises(StartupError, match="head is an MTP head, which only drafts for another model"):
        resolve(home, "head")
    assert [it.name for it in served(Settings(model=resolve(home, "m")[0], home=home))] == ["m"]


def test_a_model_whose_drafter_is_not_downloaded_fails_on_demand_with_what_to_pull(home):
    (home / "models.toml").write_text('[models.m]\npath = "big"\ndraft = "org/small"')
    folder_of(home / "big", checkpoint_files())
    with pytest.raises(StartupError, match="Run `lungfish pull org/small`"):
        check_draft(on_demand(home, "m"), home)
    cached(home, "org/small", head_files())
    assert check_draft(on_demand(home, "m"), home) == "head"


@pytest.mark.parametrize(
    ("machine", "task", "cause"),
    [
        ({"speculation": False}, "chat", "--no-speculation"),
        ({"shards": 2}, "chat", "--shards"),
        ({}, "embedding", "text"),
    ],
)
def test_where_nothing_drafts_a_flag_is_refused_and_a_key_is_warned_of(home, machine, task, cause):
    (home / "models.toml").write_text(f'[models.m]\npath = "big"\ndraft = "org/absent"\ntask = "{task}"')
    folder_of(home / "big", checkpoint_files("mtp.fc"))
    spec, [warning] = resolve(home, "m", Machine(None, **machine))
    assert (spec.draft, cause in warning) == (None, True)
    with pytest.raises(StartupError, match=f"--draft org/absent cannot be used, since .*{cause}"):
        resolve(home, "m", Machine(None, **machine), draft="org/absent")


def sparse_drafter(folder, size):
    model_folder(folder, num_hidden_layers=1)
    header = json.dumps({"all": {"data_offsets": [0, size]}}).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + size)


def test_a_named_drafter_counts_in_the_choice_of_weights_and_in_placements(home):
    (home / "models.toml").write_text('[models.m]\nweights = ["./large", "./small"]\ndraft = "./drafter"')
    model_folder(home / "large", 1600 * MIB)
    model_folder(home / "small", 100 * MIB)
    sparse_drafter(home / "drafter", 1400 * MIB)
    budget = 3500 * MIB
    assert resolve(home, "m", Machine(budget), draft="none")[0].path.name == "large"
    assert (
        resolve(home, "m", Machine(budget))[0].path == on_demand(home, "m", memory_budget=budget).path == home / "small"
    )
    with pytest.raises(StartupError, match=r"need 100.0 MiB and its drafter's 1.4 GiB .* or --draft none"):
        resolve(home, "m", Machine(1200 * MIB))

    placements = json.loads(lungfish(home.parent, "placement", "m", "--json", "--memory-budget", budget).stdout)
    assert placements[0]["loads"][0]["weights"] // MIB == 1500


@pytest.fixture
def hub():
    with Hub() as hub:
        hub.repos |= {WEIGHTS: checkpoint_files(), HEAD: head_files()}
        yield hub


def start(home, hub, *arguments):
    """The warnings of `serve` on its way to a port that is taken, by which time it has all its weights."""
    taken = hub.variables["HF_ENDPOINT"].rpartition(":")[2]
    *said, last = lungfish(home.parent, "serve", "--port", taken, *arguments, **hub.variables).stderr.splitlines()
    assert "is in use" in last
    return [line for line in said if "warning" in line]


def test_pull_fetches_the_head_of_a_built_in_model(home, hub):
    assert lungfish(home.parent, "pull", "Qwen3.5-4B", **hub.variables).returncode == 0
    assert check_draft(on_demand(home, "Qwen3.5-4B"), home) == "head"


def test_a_head_that_cannot_be_had_costs_one_line_and_is_not_asked_for_at_every_start(home, hub):
    del hub.repos[HEAD]
    [line] = start(home, hub, "--model", "Qwen3.5-4B")
    assert f"without its MTP head until `lungfish pull {HEAD}`" in line
    hub.requests.clear()
    assert (len(start(home, hub, "--model", "Qwen3.5-4B")), hub.requests) == (1, [])

    result = lungfish(home.parent, "pull", "Qwen3.5-4B", "--json", **hub.variables)
    statuses = [json.loads(line)["status"] for line in result.stdout.splitlines()]
    assert (statuses.count("warning"), statuses[-1]) == (1, "done")


def test_a_start_fetches_the_head_of_weights_that_are_here(home, hub):
    cached(home, WEIGHTS, checkpoint_files())
    start(home, hub, "--model", "Qwen3.5-4B")
    assert on_demand(home, "Qwen3.5-4B").draft.name == HEAD


def test_a_named_drafter_is_downloaded_and_refused_before_any_runner_starts(home, hub):
    cached(home, WEIGHTS, checkpoint_files())
    hub.repos["org/narrow"] = head_files(hidden_size=512)
    result = lungfish(home.parent, "serve", "--model", WEIGHTS, LUNGFISH_DRAFT="org/narrow", **hub.variables)
    assert result.returncode == 78
    assert "The head org/narrow has a width of 512" in result.stderr.splitlines()[-1]

    (home / "models.toml").write_text(f'[models.m]\nweights = "{WEIGHTS}"\ndraft = "org/narrow"')
    assert "m: The head org/narrow has a width of 512" in lungfish(home.parent, "doctor", "--port", 0).stdout


def test_selftest_says_to_pull_the_drafter_if_that_is_what_is_missing(home):
    cached(home, WEIGHTS, checkpoint_files())
    result = lungfish(home.parent, "selftest", "--model", WEIGHTS, "--draft", "org/small")
    assert "Run `lungfish pull org/small` first" in complaint(result)
