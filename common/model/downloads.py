"""Fetches from the Hugging Face hub at one commit, and never takes an outage for a file that is not there.

huggingface_hub is imported in the functions, as a mistake in a config should not wait for it.
"""

import logging
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_attempt, stop_after_delay, wait_exponential

from common.config import ModelConfig
from common.errors import InputError, RunError
from common.urls import Url, local, location

PATIENCE_S = 300
ADVICE = {
    "model": "If it is an earlier stage's run.dir, run that stage first. If it is private or gated, set HF_TOKEN.",
    "dataset": "To choose a part, write {dataset: NAME, subset: NAME, split: NAME}. If it is private, set HF_TOKEN.",
}
MORE_TEMPLATES = "additional_chat_templates"
# transformers takes a default for any of these that it cannot get. Offline, a cache may lack the other descriptions.
DECISIVE = "config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"
DESCRIPTIVE = re.compile(
    rf"[^/]*(config|token|tekken|template|vocab|merges)[^/]*\.(json|txt)|tokenizer[^/]*|{MORE_TEMPLATES}/[^/]+"
    r"|[^/]+\.(jinja|model|tiktoken|spm|codes|py)"
)

Commits = dict[str, str]  # by "owner/name@revision", with "datasets/" before the name of a data set
T = TypeVar("T")


def is_folder(name: str) -> bool:
    """Here or in object storage, and so not on the hub."""
    return bool(Url.parse(name)) or Path(name).is_dir()


def name_here(model: ModelConfig) -> str:
    """For `from_pretrained`. A model in object storage is this node's copy, to which weights must be fetched first."""
    if not Url.parse(model.name):
        return model.name
    return str(local(model.name, lambda name: bool(DESCRIPTIVE.fullmatch(name))))


def commit_of(name: str, revision: str | None, known: Commits, kind: str = "model") -> str | None:
    """What the revision stood for when it was first asked for. It is added to `known`. A folder has none."""
    if is_folder(name):
        return revision
    from huggingface_hub import HfApi, is_offline_mode
    from huggingface_hub.errors import RevisionResolutionError
    from huggingface_hub.utils import httpx

    def resolve() -> str:
        ask = partial(HfApi().resolve_revision, name, repo_type=kind, revision=revision)
        try:
            return ask(local_files_only=is_offline_mode()).resolved
        except httpx.HTTPError:  # it turns to the cache in some outages, but not at a rate limit or a proxy
            with suppress(RevisionResolutionError):
                return ask(local_files_only=True).resolved
            raise

    def is_worth_waiting(error: BaseException) -> bool:
        """Nothing shows yet that the name is not a mistyped path, or that this machine ever reaches the hub."""
        no_network = httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError
        return not Path(name).parent.is_dir() and not any(isinstance(cause, no_network) for cause in _causes(error))

    if (key := f"{'datasets/' if kind == 'dataset' else ''}{name}@{revision or 'main'}") not in known:
        known[key] = ask_hub(name, resolve, ADVICE[kind], is_worth_waiting)
    return known[key]


def fetch(model: ModelConfig, name: str) -> Path | None:
    """One of the model's files, or None if it is certain that the model has no such file."""
    if is_folder(model.name):
        return local(file) if (file := location(model.name) / name).is_file() else None
    from huggingface_hub import hf_hub_download

    if name not in _listing(model.name, commit := commit_of(model.name, model.revision, {})):
        return None
    return Path(ask_hub(model.name, lambda: hf_hub_download(model.name, name, revision=commit), f"It needs {name}."))


def copy_companions(model: ModelConfig, folder: Path) -> None:
    """vLLM will not start a model with a vision tower without these."""
    for name in ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"):
        if path := fetch(model, name):
            shutil.copyfile(path, folder / name)


def fetch_descriptions(model: ModelConfig) -> str | None:
    """Brings all that transformers reads of a hub model into the cache, but for the weights. Returns the commit."""
    from huggingface_hub import is_offline_mode

    commit = commit_of(model.name, model.revision, {})
    for name in _listing(model.name, commit):
        if name in DECISIVE or (DESCRIPTIVE.fullmatch(name) and not is_offline_mode()):
            fetch(model.model_copy(update={"revision": commit}), name)
    return commit


def ask_hub(
    what: str,
    request: Callable[[], T],
    advice: str = ADVICE["model"],
    is_worth_waiting: Callable[[BaseException], bool] = lambda error: True,
) -> T:
    """Tries again during an outage. A refusal, and a file that the cache lacks offline, are the user's to mend."""
    from huggingface_hub import is_offline_mode

    remedy = "set HF_HUB_OFFLINE=1 to use only what is cached"
    warning = f"cannot reach the hub for {what}, and will try again. Or {remedy}"
    retrying = Retrying(
        retry=retry_if_exception(lambda error: _is_outage(error) and is_worth_waiting(error)),
        stop=stop_after_delay(PATIENCE_S) & stop_after_attempt(2),  # one long download may take all the time
        wait=wait_exponential(max=30),
        before_sleep=lambda _: logging.getLogger(__name__).warning(warning),
        reraise=True,
    )
    try:
        return retrying(_with_timeouts, request)
    except Exception as error:  # they have many kinds, with no base of their own
        cause = " ".join(str(error).split())[:300]
        if _is_outage(error):
            raise RunError(
                f"cannot reach the hub for {what}, and there is no such folder. If it is on the hub, run the command "
                f"again once that is back, or {remedy}.\n{cause}"
            ) from None
        place = "the hub's cache, as HF_HUB_OFFLINE is set" if is_offline_mode() else "the hub"
        raise InputError(
            f"there is no folder {what}, and it could not be had from {place}. {advice}\n{cause}"
        ) from None


def _listing(name: str, commit: str | None) -> list[str]:
    """The names of a commit's files. A cache that was never told them stands in offline, or if it leaves no doubt."""
    from huggingface_hub import HfApi, get_cached_repo_tree, is_offline_mode, snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def stored() -> list[str] | None:
        with suppress(CachedRepoTreeNotFoundError):
            return [file.path for file in get_cached_repo_tree(name, revision=commit)]
        return None

    def ask() -> list[str]:
        # This stores the list, but if the hub is away it returns whatever the cache has.
        with disable_progress_bars():
            folder = Path(snapshot_download(name, revision=commit, allow_patterns="*config.json"))
        cached = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        # The cache also notes the files that the hub has denied having.
        is_settled = all(try_to_load_from_cache(name, file, revision=commit) for file in DECISIVE)
        is_whole = is_offline_mode() or (is_settled and any(file.endswith(".safetensors") for file in cached))
        return stored() or (cached if is_whole else HfApi().list_repo_files(name, revision=commit))

    return stored() or ask_hub(name, ask)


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


def _is_outage(error: BaseException) -> bool:
    from huggingface_hub import is_offline_mode
    from huggingface_hub.errors import FileMetadataError, XetDownloadError
    from huggingface_hub.utils import httpx

    for cause in () if is_offline_mode() else _causes(error):
        if (response := getattr(cause, "response", None)) is not None:
            return response.status_code in (408, 429) or response.status_code >= 500
        if isinstance(cause, ConnectionError | httpx.TransportError | FileMetadataError | XetDownloadError):
            return True
    return False


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The libraries wrap the failure of a request in errors such as `FileNotFoundError`, some of them `from None`."""
    while error:
        yield error
        error = error.__cause__ or error.__context__
