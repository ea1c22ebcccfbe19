"""Reading `.pt2` files. Nothing here runs their code, or needs the stack."""
