"""Each view is a function that makes a `Diagram`: it has `layout` place what `model` says."""
