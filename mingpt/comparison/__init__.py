"""Did my change help? Runs become a table or a picture. Nothing here imports torch."""
