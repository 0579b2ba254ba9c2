"""The work behind each command of `verbatim.cli` and each function of `verbatim.api`."""
