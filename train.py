"""`python train.py --help`. Installed, this is `mdlm-train`."""

from mdlm.cli.train import main

if __name__ == "__main__":
    main()
