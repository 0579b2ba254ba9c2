"""Failures that reach the user as a message and an exit status, with no traceback."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from common.urls import Location


class VerbatimError(Exception):
    exit_status = 1


class InputError(VerbatimError):
    """A mistake in the config, the data, a reward file or the run's folder."""

    exit_status = 2


class RunError(VerbatimError):
    """A run that cannot go on."""


class FingerprintError(RunError):
    """A batch, weights or a checkpoint that belongs to another tokenizer."""


class GapError(RunError):
    """The sampler and the learner give the same tokens different probabilities."""


class SuspectGapError(GapError):
    """A gap above the limit on so few tokens that it may be rounding. A run does not stop for this alone."""


class GradientError(RunError):
    """A gradient that is not finite, and so was not applied."""


class StallError(RunError):
    """A process gave no answer in time."""


class StoreError(RunError):
    """Object storage has been out of reach for too long."""


class TakeoverError(RunError):
    """Another process has become the writer of a run in object storage."""


class LostError(RunError):
    """A process died. A new one may do better."""


class PeerLostError(LostError):
    """Raised by an actor that could not reach the learner or the teacher, so that the blame does not fall on itself."""


class TransferError(LostError):
    """A transfer by NCCL left the learner of no more use. The run goes on without NCCL."""


class DamagedError(InputError):
    """A checkpoint whose files are not those that were saved."""

    def __init__(self, message: str, folder: "Location") -> None:
        super().__init__(message, folder)
        self.folder = folder

    def __str__(self) -> str:
        return self.args[0]
