"""From an example to a scored group: `recorder` keeps an episode's turns, and `rollouts` drive it."""
