"""From an example to a scored group: `recorder` keeps an episode's turns, and `episodes` drives it."""
