"""The run's one tokenizer: `freezing` builds it, `frozen` is its bytes, and `tokenizer` encodes and decodes."""
