"""The user's own `vllm serve` command: reading it, changing it, and starting its engine."""
