"""The fast path: the same loss and gradients as transformers, PEFT and TRL give, from less work."""
