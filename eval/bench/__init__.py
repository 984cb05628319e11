"""`eval bench`: our speed beside PyTorch peers. Only `peers.py` imports those."""
