"""`eval bench` times us against PyTorch baselines ("peers"). Only `peers.py` imports them."""
