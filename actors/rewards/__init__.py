"""Reward functions: the built-in ones, and the worker processes that call users' own."""
