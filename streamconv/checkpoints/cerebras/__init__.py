"""MPT as the GPT2LMHeadModel of the Cerebras Model Zoo."""
