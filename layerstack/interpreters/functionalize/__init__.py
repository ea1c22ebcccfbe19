"""The Functionalize layer, which turns writes into pure ops. Begin with `layer`."""
