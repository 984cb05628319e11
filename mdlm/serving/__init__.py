"""The server behind `mdlm-serve`. It needs the `serve` extra."""
