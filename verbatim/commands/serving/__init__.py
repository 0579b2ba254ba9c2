"""`verbatim serve` and `verbatim chat`: a trained model in this process, prompted as it was in training."""
