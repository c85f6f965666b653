"""Asking the Hugging Face Hub about a repository, without downloading it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_url
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from lungfish.errors import StartupError
from lungfish.model_files import WEIGHT_FILES
from lungfish.models.servable import config_problem
from lungfish.models.tasks import MODULES_FILE, task_from
from lungfish.models.weights import (
    HubUnreachableError,
    Metadata,
    Repo,
    files_problem,
    parse_model_config,
    tokenizer_problem,
)
from lungfish.settings import Task

# What mlx-lm may open. Python files are only run under --trust-remote-code.
_NEEDED = (WEIGHT_FILES, "*.json", "*.jinja", "*.txt", "*.py", "*.tiktoken", "tokenizer.model", "tiktoken.model")
_MODULE_CONFIG = re.compile(r"\d+_\w+/config\.json")  # That of a sentence-transformers module, such as 1_Pooling.


@dataclass(frozen=True)
class Listing:
    repo: Repo
    commit: str
    sizes: dict[str, int]  # Of the files that are needed.
    metadata: Metadata

    def problem(self, task: Task | None) -> str | None:
        """Why it could not be served, for that task or else for the one that it seems to have."""
        config, modules = self.metadata.config, ["Transformer"] if MODULES_FILE in self.sizes else []
        return config_problem(config, self.repo, task or task_from(self.repo.snapshot(self.commit), config, modules))


def list_repo(repo: Repo, timeout: float) -> Listing:
    with explain_errors(repo):
        api = HfApi()
        commit = api.model_info(repo.id, timeout=timeout).sha or "main"
        files = [
            file for file in api.list_repo_tree(repo.id, revision=commit, recursive=True) if type(file) is RepoFile
        ]
        names = {file.path for file in files}
        if problem := files_problem(names, repo):
            raise StartupError(problem)
        url = hf_hub_url(repo.id, "config.json", revision=commit)
        response = get_session().get(url, headers=build_hf_headers(), timeout=timeout, follow_redirects=True)
        hf_raise_for_status(response)
    config = parse_model_config(response.content, repo)
    if problem := tokenizer_problem(names, repo, lambda: config):
        raise StartupError(problem)
    sizes = {file.path: file.size for file in files if _is_needed(file.path)}
    size = sum(size for name, size in sizes.items() if fnmatch(name, WEIGHT_FILES))
    return Listing(repo, commit, sizes, Metadata(config, size))


def _is_needed(name: str) -> bool:
    if "/" in name:
        return bool(_MODULE_CONFIG.fullmatch(name))
    return any(fnmatch(name, pattern) for pattern in _NEEDED)


@contextmanager
def explain_errors(repo: Repo) -> Iterator[None]:
    """Turns the Hub's failures into one line each."""
    try:
        yield
    except errors.GatedRepoError:
        raise StartupError(
            f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise StartupError(
            f"{repo} is neither a folder nor a public model on the Hub. Check the name; if it is private, set HF_TOKEN."
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == 429 or status >= 500:
            raise HubUnreachableError(f"The Hub answered {status} for {repo}. Try again in a while.") from None
        raise StartupError(
            f"The Hub answered {status} for {repo}. Check the name, and HF_TOKEN if it is set."
        ) from None
    except (httpx2.HTTPError, httpx2.InvalidURL, errors.LocalEntryNotFoundError) as error:
        raise HubUnreachableError(
            f"Cannot reach {constants.ENDPOINT} for {repo} ({type(error).__name__}). "
            "Check the network and try again: a download goes on from where it stopped."
        ) from None
    except OSError as error:
        raise StartupError(
            f"Cannot save {repo} in {constants.HF_HUB_CACHE}: {error.strerror or error}. Set HF_HOME to another folder."
        ) from None
    except (ValueError, KeyError, TypeError):
        raise HubUnreachableError(f"{constants.ENDPOINT} does not answer as the Hub does. Check the network.") from None
