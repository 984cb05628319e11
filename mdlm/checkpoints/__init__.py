"""Run folders, Orbax weights, the Hugging Face Hub, and import and export by model family."""
