"""`python -m otvm_cli`, which is how torchrun starts it."""

from otvm_cli.cli import main

if __name__ == "__main__":
    main()
