"""Our other packages have ordinary top-level names, which a user's own modules can hide."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path


def shadowed() -> str | None:
    """What to tell the user, if one is hidden."""
    home = Path(__file__).resolve().parent.parent
    for name in ("common", "actors", "learner"):
        # Ray puts the current folder first on its workers' path, even when it is not on ours.
        spec = PathFinder.find_spec(name, [str(Path.cwd()), *sys.path])
        if not (spec and spec.origin):
            continue
        found = Path(spec.origin).resolve()
        is_a_checkout = (found.parent.parent / "verbatim" / "shadowing.py").exists()
        if found != home / name / "__init__.py" and not is_a_checkout:
            return f"{found} hides Verbatim's own package {name!r}. Rename it, or start from another folder"
    return None
