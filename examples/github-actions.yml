# Copy this to .github/workflows/score.yml. To store a baseline of your own, run the same command
# without --baseline, and commit its report.
name: score
on: [push, pull_request]
permissions:
  contents: read
jobs:
  score:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: pyproject.toml
      # In a fork of mdlm. Elsewhere, install it from its git URL, at a fixed commit.
      - run: pip install .
      # Your own run folder or export goes in place of tiny-sudoku.
      - run: >-
          mdlm-eval score --checkpoint=tiny-sudoku --task=sudoku --limit=200 --samplers=less
          --baseline=examples/baseline.json --output=report.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: report.*
