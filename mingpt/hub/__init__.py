"""Other people's models in and out, without `transformers`: a file for each family or format."""
