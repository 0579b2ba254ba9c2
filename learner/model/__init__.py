"""From token IDs to logprobs: packing, the chunked head, fused kernels and sharding."""
