"""`python -m chitu` is the `chitu` command."""

from chitu.cli import main

if __name__ == "__main__":
    main()
