"""What the Grad and Jvp layers are built from. Begin with `tracked`."""
