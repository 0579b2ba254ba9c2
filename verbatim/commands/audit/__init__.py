"""`verbatim audit`: finds what breaks tags in any model or adapter, whoever trained it."""
