"""What the Vmap layer is built from, and its variants: named axes, meshes and branches."""
