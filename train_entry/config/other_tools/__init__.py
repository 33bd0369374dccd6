"""The keys of TRL, Axolotl, transformers and peft, and what an experiment has in their place."""
