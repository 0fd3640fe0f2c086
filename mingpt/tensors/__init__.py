"""The tensors of a forward pass by name: holding them and changing them, all through hooks."""
