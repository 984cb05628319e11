"""Shows a generation step by step, as a web page or in the terminal."""
