"""Failures that reach the user as a message and an exit status, with no traceback."""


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
