from mdlm.eval.cli import main

main()
