"""The settings as a later release might have them, with a new one in each kind of place. None of them is free."""

from common import config as settings
from common.config import Config, Section


class Replay(Section):
    size: int = 4


class LaterLora(settings.LoraConfig):
    dropout: float = 0.0


class LaterModel(settings.ModelConfig):
    lora: LaterLora | None = LaterLora()


class LaterReward(settings.RewardConfig):
    clip: float | None = 5.0


class LaterTeacher(settings.TeacherConfig):
    temperature: float = 1.0


class LaterTrain(settings.TrainConfig):
    steps_per_batch: int = 1
    betas: tuple[float, float] = (0.9, 0.999)


class LaterConfig(Config):
    model: LaterModel
    rewards: list[LaterReward] = []  # noqa: RUF012
    teacher: LaterTeacher | None = None
    train: LaterTrain
    replay: Replay = Replay()
    optional_replay: Replay | None = None
