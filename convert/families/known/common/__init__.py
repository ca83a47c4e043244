"""The larger parts that several families have in common, each with what the runtimes need to know of it."""
