"""Fetches from the Hugging Face hub at one commit, and never takes an outage for a file that is not there.

huggingface_hub is imported in the functions, as a mistake in a config should not wait for it.
"""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential

from common.config import ModelConfig
from common.errors import InputError, RunError
from common.urls import Url, local, location

PATIENCE_S = 300
ADVICE = {
    "model": "If it is an earlier stage's run.dir, run that stage first. If it is private or gated, set HF_TOKEN.",
    "dataset": "To choose a part, write {dataset: NAME, subset: NAME, split: NAME}. If it is private, set HF_TOKEN.",
}
MORE_TEMPLATES = "additional_chat_templates"
# transformers takes a default for any of these that it cannot get. Offline, a cache may lack all but the first kind.
DECISIVE = r"(generation_|tokenizer_)?config\.json|chat_template\.jinja"
DESCRIPTIVE = rf"tokenizer[^/]*|({MORE_TEMPLATES}/)?[^/]+\.(json|jinja|txt|model|tiktoken|spm|codes|py)"

Commits = dict[str, str]  # by "owner/name@revision", with "datasets/" before the name of a data set
T = TypeVar("T")


def is_folder(name: str) -> bool:
    """Here or in object storage, and so not on the hub."""
    return bool(Url.parse(name)) or Path(name).is_dir()


def name_here(model: ModelConfig) -> str:
    """For `from_pretrained`. A model in object storage is this node's copy, to which weights must be fetched first."""
    is_wanted = re.compile(DESCRIPTIVE).fullmatch
    return str(local(model.name, lambda name: bool(is_wanted(name)))) if Url.parse(model.name) else model.name


def commit_of(name: str, revision: str | None, known: Commits, kind: str = "model") -> str | None:
    """What the revision stood for when it was first asked for. It is added to `known`. A folder has none."""
    if is_folder(name):
        return revision
    from huggingface_hub import HfApi, is_offline_mode

    if (key := f"{'datasets/' if kind == 'dataset' else ''}{name}@{revision or 'main'}") not in known:
        resolve = partial(HfApi().resolve_revision, repo_type=kind, local_files_only=is_offline_mode())
        known[key] = ask_hub(name, lambda: resolve(name, revision=revision).resolved, ADVICE[kind])
    return known[key]


def fetch(model: ModelConfig, name: str) -> Path | None:
    """One of the model's files, or None if it is certain that the model has no such file."""
    if is_folder(model.name):
        return local(file) if (file := location(model.name) / name).is_file() else None
    from huggingface_hub import hf_hub_download

    if name not in _listing(model.name, commit := commit_of(model.name, model.revision, {})):
        return None
    return Path(ask_hub(model.name, lambda: hf_hub_download(model.name, name, revision=commit), f"It needs {name}."))


def fetch_descriptions(model: ModelConfig) -> str | None:
    """Brings all that transformers reads of a hub model into the cache, but for the weights. Returns the commit."""
    from huggingface_hub import is_offline_mode

    commit = commit_of(model.name, model.revision, {})
    for name in _listing(model.name, commit):
        if re.fullmatch(DECISIVE if is_offline_mode() else DESCRIPTIVE, name):
            fetch(model.model_copy(update={"revision": commit}), name)
    return commit


def ask_hub(what: str, request: Callable[[], T], advice: str = ADVICE["model"]) -> T:
    """Tries again during an outage. A refusal, and a file that the cache lacks offline, are the user's to mend."""
    from huggingface_hub import is_offline_mode

    retrying = Retrying(
        retry=retry_if_exception(lambda error: _is_outage(error) and not is_offline_mode()),
        stop=stop_after_delay(PATIENCE_S),
        wait=wait_exponential(max=30),
        before_sleep=lambda _: logging.getLogger(__name__).warning("cannot reach the hub for %s; trying again", what),
        reraise=True,
    )
    try:
        return retrying(_with_timeouts, request)
    except Exception as error:  # they have many kinds, with no base of their own
        cause = " ".join(str(error).split())[:300]
        if _is_outage(error) and not is_offline_mode():
            raise RunError(
                f"cannot reach the hub for {what}, after {PATIENCE_S} s of trying. Run the command again once it is "
                f"back, or set HF_HUB_OFFLINE=1 to use only what is cached.\n{cause}"
            ) from None
        place = "the hub's cache, as HF_HUB_OFFLINE is set" if is_offline_mode() else "the hub"
        raise InputError(
            f"there is no folder {what}, and it could not be had from {place}. {advice}\n{cause}"
        ) from None


def _listing(name: str, commit: str | None) -> list[str]:
    """The names of a commit's files. Offline, a cache that was never told them counts as complete."""
    from huggingface_hub import HfApi, get_cached_repo_tree, is_offline_mode, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    with suppress(CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(name, revision=commit)]
    # This stores the list in the cache, but says nothing if the hub is away.
    folder = Path(ask_hub(name, lambda: snapshot_download(name, revision=commit, allow_patterns="*config.json")))
    if is_offline_mode():
        return [str(path.relative_to(folder)) for path in folder.rglob("*")]
    return ask_hub(name, lambda: HfApi().list_repo_files(name, revision=commit))


def _with_timeouts(request: Callable[[], T]) -> T:
    """The hub's client sets none for listings, and so would wait for ever on a server that has stalled."""
    from huggingface_hub import constants, get_session

    def limit(sent: Any) -> None:
        given = sent.extensions["timeout"]
        sent.extensions["timeout"] = {key: given[key] or constants.HF_HUB_DOWNLOAD_TIMEOUT for key in given}

    (hooks := get_session().event_hooks["request"]).append(limit)
    try:
        return request()
    finally:
        hooks.remove(limit)


def _is_outage(error: BaseException | None) -> bool:
    """The libraries wrap the failure of a request in errors of their own, such as `FileNotFoundError`."""
    from huggingface_hub.errors import FileMetadataError, XetDownloadError
    from huggingface_hub.utils import httpx

    if (response := getattr(error, "response", None)) is not None:
        return response.status_code in (408, 429) or response.status_code >= 500
    is_lost = isinstance(error, ConnectionError | httpx.TransportError | FileMetadataError | XetDownloadError)
    return error is not None and (is_lost or _is_outage(error.__cause__))
