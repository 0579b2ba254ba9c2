"""TRL's `GRPOTrainer`, as a translation onto a Verbatim run. It needs TRL, which nothing else here imports."""

from trl import GRPOConfig

from verbatim.trl.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
