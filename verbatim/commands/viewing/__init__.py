"""`verbatim inspect` and `verbatim report`: a run's tokens and curves, read from its folder."""
