"""A user's own loss and advantages: loads them, tries them, and checks what they return."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import user_code
from common.config import TrainConfig
from common.errors import InputError, RunError
from common.groups import GroupId
from common.trajectory import Group
from common.user_code import UserCode
from learner.objectives.advantages import Rewards, Values, arguments
from learner.objectives.tokens import Tokens, Totals


def load(code: Mapping[str, UserCode]) -> dict[str, Callable[..., Any]]:
    callers: dict[str, Callable[..., Any]] = {"loss": _loss, "advantage": _advantage}
    return {key: partial(callers[key], user_code.load(own)) for key, own in code.items()}


def require_usable(code: Mapping[str, UserCode], train: TrainConfig, device: str) -> None:
    """Before any weights load. An advantage may count on the run's own rewards, so it is not called."""
    if "advantage" in code:
        try:
            user_code.keywords_of(user_code.load(code["advantage"]), arguments(Group(GroupId(0, 0), 0, ()), train, {}))
        except TypeError as error:
            raise InputError(f"train.advantage: write it as advantage(rewards, **kwargs), as it is {error}") from None
    if "loss" in code:
        logprobs = torch.linspace(-2, -1, 16, device=device, requires_grad=True)
        fixed, zeros = logprobs.detach() - 0.01, torch.zeros(16, dtype=torch.long, device=device)
        reference = fixed if train.kl_coef else None
        tokens = Tokens(
            train, Totals(16, 1, 16), logprobs, fixed, zeros + 1.0, zeros, reference, zeros == 0, zeros, -fixed
        )
        try:
            if not load({"loss": code["loss"]})["loss"](tokens).requires_grad:
                raise RunError("train.loss: its values have no gradient; compute them from tokens.logprobs")
        except RunError as error:
            raise InputError(f"{error}\nIt was tried as loss(tokens) on a made-up episode") from None


def _loss(function: Callable[[Tokens], Any], tokens: Tokens) -> Tensor:
    """It sees one episode at a time, so no mean that it takes can depend on how the step is split."""
    losses = []
    for episode in tokens.by_episode():
        losses.append(values := _call("loss", function, episode))
        if not isinstance(values, Tensor) or values.shape != episode.logprobs.shape:
            found = f"a tensor of shape {list(values.shape)}" if isinstance(values, Tensor) else f"{values!r:.80}"
            raise RunError(f"train.loss: it must give a tensor with a value for each token, but gave {found}")
        for name, total in episode.logged.items():
            tokens.logged[f"loss/{name}"] = tokens.logged.get(f"loss/{name}", 0) + total
    return torch.cat(losses)


def _advantage(function: Callable[..., Any], rewards: Rewards, **given: Any) -> Values:
    turns = list(map(len, given["turn_rewards"]))
    taken = {name: given[name] for name in user_code.keywords_of(function, given)}
    found = _call("advantage", function, rewards, **taken)
    try:
        values = [np.asarray(0 if value is None else value, float) for value in found]
        if all(v.shape in ((), (count,)) and np.isfinite(v).all() for v, count in zip(values, turns, strict=True)):
            return [value.tolist() for value in values]
    except (TypeError, ValueError):
        pass
    raise RunError(
        f"train.advantage: it must give each episode a finite number, or a list with one for each turn. For the "
        f"rewards {rewards!r:.200}, of episodes with {turns!r:.200} turns, it gave {found!r:.200}"
    )


def _call(key: str, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    try:
        return function(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except (Exception, SystemExit) as error:
        raise RunError(f"train.{key}: {user_code.describe(error)}") from None
