"""What each kind of layer does with an op."""
