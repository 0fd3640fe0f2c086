"""A MODEL becomes a LanguageModel, which takes text and gives text."""
