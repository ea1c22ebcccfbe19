"""Recording the flat ops that transforms produce, simplifying them, and running them again."""
