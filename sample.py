"""`python sample.py --help`. Installed, this is `mdlm-sample`."""

from mdlm.cli.sample import main

if __name__ == "__main__":
    main()
