"""LoRA on the Llama-8B shape, beside transformers with peft and Liger."""
