"""Pipeline parallelism for a model that is not traced."""
