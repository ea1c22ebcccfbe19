"""Composable function transforms for PyTorch."""
