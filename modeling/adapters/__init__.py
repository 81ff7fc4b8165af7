"""LoRA adapters: PEFT's folders, and the form that an adapter has on a rank."""
