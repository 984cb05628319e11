"""Training recipes. Each is an ml-collections file with a `get_config(variant)`."""
