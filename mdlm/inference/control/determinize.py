"""Reads a regex and prints its byte automaton. It runs as a subprocess so that it can time out."""

import json
import sys

from outlines_core import Index, Vocabulary

if __name__ == "__main__":
    index = Index(sys.stdin.read(), Vocabulary(256, {bytes([i]): [i] for i in range(256)}))
    moves = index.get_transitions()
    moves = moves if len(moves) <= int(sys.argv[1]) else {}
    json.dump([index.get_initial_state(), list(index.get_final_states()), moves], sys.stdout)
