"""`python -m lungfish`."""

from lungfish.cli import main

if __name__ == "__main__":
    main()
