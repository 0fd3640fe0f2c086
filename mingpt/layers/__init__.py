"""What later architectures add to the GPT of model.py."""
